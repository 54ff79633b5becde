//! The Toom-Cook schemes F(m, r), and their matrices, which are built at compile time.
//!
//! With `B` for the data, `G` for the taps and `A` for the outputs, one axis computes
//! `y = A'[(G w) * (B x)]`, and its weight gradient `dw = G'[(A dy) * (B x)]`.

/// The most products that a scheme has.
pub const MAX_POINTS: usize = 8;

/// `outputs` neighbouring results of a correlation with `taps` taps, from `points()` products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    pub outputs: usize,
    pub taps: usize,
}

/// Calls a macro with every scheme, as `(outputs, taps, points)`.
macro_rules! with_schemes {
    ($apply:ident) => {
        $apply! {
            (1, 1, 1), (4, 2, 5), (5, 2, 6), (7, 2, 8), (2, 3, 4), (3, 3, 5), (4, 3, 6), (5, 3, 7),
            (6, 3, 8), (5, 4, 8), (4, 5, 8)
        }
    };
}

pub(super) use with_schemes;

macro_rules! list {
    ($(($outputs:literal, $taps:literal, $points:literal)),*) => {
        [$(Scheme { outputs: $outputs, taps: $taps }),*]
    };
}

impl Scheme {
    pub const ALL: [Self; 11] = with_schemes!(list);
    /// Plain sums along an axis.
    pub const PLAIN: Self = Self::ALL[0];

    pub const fn points(self) -> usize {
        self.outputs + self.taps - 1
    }

    /// By what factor rounding errors exceed those of plain sums, in the worst output and in the
    /// worst tap of the weight gradient.
    pub fn error_growth(self) -> [f64; 2] {
        const SQUARED: [[f64; 2]; Scheme::ALL.len()] = {
            let (mut table, mut index) = ([[0.0; 2]; Scheme::ALL.len()], 0);
            while index < table.len() {
                let Scheme { outputs, taps } = Scheme::ALL[index];
                let points = Scheme::ALL[index].points();
                let (a, g) = (matrix(OUTPUTS, points, outputs), matrix(TAPS, points, taps));
                let b = matrix(DATA, points, points);
                table[index] =
                    [noise(&a, &g, &b) / taps as f64, noise(&g, &a, &b) / outputs as f64];
                index += 1;
            }
            table
        };
        let index = Self::ALL.iter().position(|&scheme| scheme == self).expect("a listed scheme");
        SQUARED[index].map(f64::sqrt)
    }
}

/// One row for each point: the pairs `p` and `-p`, then 0 if the count is even, then infinity.
/// The row of `-p` is that of `p` with its odd columns negated.
pub type Matrix = [[f64; MAX_POINTS]; MAX_POINTS];

pub const DATA: u8 = 0;
pub const TAPS: u8 = 1;
pub const OUTPUTS: u8 = 2;

/// The positive points. A search over short binary fractions found the least `error_growth` here.
const fn pairs(points: usize) -> &'static [f64] {
    match points {
        4 => &[1.0],
        5 => &[0.375, 1.25],
        6 => &[0.625, 1.5],
        7 => &[0.25, 0.875, 1.75],
        8 => &[0.5, 1.0, 2.0],
        _ => &[],
    }
}

const fn point(points: usize, row: usize) -> f64 {
    match row / 2 < pairs(points).len() {
        true if row.is_multiple_of(2) => pairs(points)[row / 2],
        true => -pairs(points)[row / 2],
        false => 0.0,
    }
}

/// The coefficients of the product of `x - p` over the finite points but that of `row`, and its
/// value at that one.
const fn basis(points: usize, row: usize) -> ([f64; MAX_POINTS], f64) {
    let (mut coefficients, mut value, mut other) = ([0.0; MAX_POINTS], 1.0, 0);
    coefficients[0] = 1.0;
    while other + 1 < points {
        if other != row {
            let (p, mut power) = (point(points, other), MAX_POINTS - 1);
            while power > 0 {
                coefficients[power] = coefficients[power - 1] - p * coefficients[power];
                power -= 1;
            }
            coefficients[0] *= -p;
            value *= point(points, row) - p;
        }
        other += 1;
    }
    (coefficients, value)
}

/// The matrix of a kind, with `points` rows and `width` columns.
const fn matrix(kind: u8, points: usize, width: usize) -> Matrix {
    let (mut matrix, mut row) = ([[0.0; MAX_POINTS]; MAX_POINTS], 0);
    while row < points {
        let is_mirror = point(points, row) < 0.0;
        let (coefficients, value) = basis(points, row);
        let (mut column, mut power) = (0, 1.0);
        while column < width {
            matrix[row][column] = match kind {
                _ if is_mirror && column % 2 == 1 => -matrix[row - 1][column],
                _ if is_mirror => matrix[row - 1][column],
                DATA => coefficients[column],
                _ if row + 1 == points => (column + 1 == width) as u8 as f64,
                TAPS => power / value,
                _ => power,
            };
            power *= point(points, row);
            column += 1;
        }
        row += 1;
    }
    matrix
}

/// Like `matrix`, with the even columns of a pair in its first row and the odd ones in its second.
/// Their sum and difference give the pair for half the multiplications.
pub const fn halves(kind: u8, points: usize, width: usize) -> Matrix {
    let (mut matrix, mut entry) = (matrix(kind, points, width), 0);
    while entry < pairs(points).len() * MAX_POINTS {
        let (row, column) = (entry / MAX_POINTS * 2, entry % MAX_POINTS);
        matrix[row + column % 2][column] = matrix[row][column];
        matrix[row + 1 - column % 2][column] = 0.0;
        entry += 1;
    }
    matrix
}

pub const fn transposed(matrix: &Matrix) -> Matrix {
    let (mut result, mut entry) = (*matrix, 0);
    while entry < MAX_POINTS * MAX_POINTS {
        let (row, column) = (entry / MAX_POINTS, entry % MAX_POINTS);
        result[column][row] = matrix[row][column];
        entry += 1;
    }
    result
}

/// The largest variance among the columns of `result`, if each product's error is independent and
/// in proportion to its size.
const fn noise(result: &Matrix, left: &Matrix, right: &Matrix) -> f64 {
    const fn energy(row: &[f64]) -> f64 {
        match row {
            [] => 0.0,
            [first, rest @ ..] => *first * *first + energy(rest),
        }
    }
    let (mut largest, mut column) = (0.0f64, 0);
    while column < MAX_POINTS {
        let (mut variance, mut row) = (0.0, 0);
        while row < MAX_POINTS {
            variance += result[row][column]
                * result[row][column]
                * energy(&left[row])
                * energy(&right[row]);
            row += 1;
        }
        largest = largest.max(variance);
        column += 1;
    }
    largest
}
