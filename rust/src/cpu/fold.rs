//! Reductions of slices, in an order that depends on their lengths alone.

use super::number::Number;

/// A way to combine elements.
pub trait Fold {
    /// The result for no elements.
    fn identity<T: Number>() -> T;
    fn combine<T: Number>(a: T, b: T) -> T;

    /// What an element contributes.
    #[inline(always)]
    fn term<T: Number>(x: T) -> T {
        x
    }
}

macro_rules! folds {
    ($($name:ident: $identity:ident, |$a:ident, $b:ident| $combine:expr $(, |$x:ident| $term:expr)?;)*) => {$(
        pub struct $name;

        impl Fold for $name {
            #[inline(always)]
            fn identity<T: Number>() -> T { T::$identity }
            #[inline(always)]
            fn combine<T: Number>($a: T, $b: T) -> T { $combine }
            $(
                #[inline(always)]
                fn term<T: Number>($x: T) -> T { $term }
            )?
        }
    )*};
}

folds! {
    Sum: ZERO, |a, b| a.plus(b);
    SumSquares: ZERO, |a, b| a.plus(b), |x| x.times(x);
    Prod: ONE, |a, b| a.times(b);
    Max: LOWEST, |a, b| if (a > b) | a.is_nan() { a } else { b };
    Min: HIGHEST, |a, b| if (a < b) | a.is_nan() { a } else { b };
}

/// The longest row that `row` sums as accurately as a pairwise sum.
pub const LONGEST_ROW: usize = 1024;

/// Folds a row. Call it under `vectorize`.
#[inline(always)]
pub fn row<F: Fold, T: Number>(values: &[T]) -> T {
    let (blocks, rest) = values.as_chunks::<32>();
    let (vectors, rest) = rest.as_chunks::<8>();
    let mut total = F::identity();
    if values.len() >= 8 {
        let mut lanes = [F::identity(); 8];
        if !blocks.is_empty() {
            let mut wide = [F::identity(); 32];
            for block in blocks {
                add_terms::<F, T>(&mut wide, block);
            }
            for part in wide.as_chunks::<8>().0 {
                merge::<F, T>(&mut lanes, part);
            }
        }
        for vector in vectors {
            add_terms::<F, T>(&mut lanes, vector);
        }
        // Hidden from the optimiser, or it narrows the loops above to suit this last step.
        let [a, b, c, d, e, f, g, h] = std::hint::black_box(lanes);
        let pairs = [F::combine(a, e), F::combine(b, f), F::combine(c, g), F::combine(d, h)];
        total = F::combine(F::combine(pairs[0], pairs[2]), F::combine(pairs[1], pairs[3]));
    }
    for &value in rest {
        total = F::combine(total, F::term(value));
    }
    total
}

/// Adds up the terms of a row of any length. Call it under `vectorize`.
#[inline(always)]
pub fn long_row<F: Fold, T: Number>(values: &[T]) -> f64 {
    let mut total = 0.0;
    for part in values.chunks(LONGEST_ROW) {
        total += row::<F, T>(part).cast::<f64>();
    }
    total
}

/// Folds each element into its own total.
#[inline(always)]
pub fn add_terms<F: Fold, T: Number>(totals: &mut [T], values: &[T]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = F::combine(*total, F::term(value));
    }
}

/// Like `add_terms`, for four rows at once.
#[inline(always)]
pub fn add_four<F: Fold, T: Number>(totals: &mut [T], [a, b, c, d]: [&[T]; 4]) {
    for ((((total, &a), &b), &c), &d) in totals.iter_mut().zip(a).zip(b).zip(c).zip(d) {
        let (ab, cd) = (F::combine(F::term(a), F::term(b)), F::combine(F::term(c), F::term(d)));
        *total = F::combine(*total, F::combine(ab, cd));
    }
}

/// Combines two sets of partial results.
#[inline(always)]
pub fn merge<F: Fold, T: Number>(totals: &mut [T], others: &[T]) {
    for (total, &other) in totals.iter_mut().zip(others) {
        *total = F::combine(*total, other);
    }
}

/// Combines the rows of partial results pairwise, into the first.
#[inline(always)]
pub fn merge_rows<T>(mut rows: &mut [T], width: usize, merge: impl Fn(&mut [T], &[T])) {
    let mut count = rows.len() / width;
    while count > 1 {
        count = count.div_ceil(2);
        let (kept, merged) = rows.split_at_mut(count * width);
        merge(kept, merged);
        rows = kept;
    }
}

/// How many adjacent rows of `width` elements to treat as one, so that loops over it are long and
/// end on a whole vector.
pub fn rows_per_group(width: usize) -> usize {
    (256 / width).next_power_of_two()
}
