//! Copies, and rows of the elementwise table, between any layouts and dtypes.

use super::{Call, Frames, Kernel, MAX_INPUTS};
use crate::backend::{Axes, Axis, Pointwise};
use crate::base::{DType, Layout, Result, ensure};
use crate::cpu::formulas::{self, Grid};
use crate::cpu::number::Number;
use crate::cpu::tile::{Extent, TILE, Tile, transfer};
use crate::cpu::tiling::StagedInput;

/// The output comes first.
const VIEWS: usize = MAX_INPUTS + 1;

/// Applies a formula, or copies if it has none.
pub struct Map<T> {
    formula: Option<(Pointwise, formulas::Kernel<T>)>,
    dtypes: Vec<DType>,
    /// The loops over one frame.
    columns: Axis<VIEWS>,
    rows: Axis<VIEWS>,
    planes: Axes<VIEWS>,
    /// Whether each frame of each operand is one run of elements that need no conversion.
    is_flat: bool,
    checks_divisor: bool,
}

impl Map<f32> {
    /// `views` are the output and then the inputs, all of one shape. A formula works in `compute`,
    /// which is `I64` or a float.
    pub fn kernel(
        formula: Option<(Pointwise, DType)>,
        views: &[(&Layout, DType)],
    ) -> Box<dyn Kernel> {
        match formula.map(|(op, compute)| (op, compute.widened())) {
            None => Box::new(Self::new(None, views)),
            Some((op, DType::F32)) => {
                Box::new(Self::new(Some((op, formulas::single::kernel(op))), views))
            }
            Some((op, DType::F64)) => {
                Box::new(Map::new(Some((op, formulas::double::kernel(op))), views))
            }
            Some((op, _)) => Box::new(Map::new(Some((op, formulas::integer::kernel(op))), views)),
        }
    }

    /// Whether a formula refuses a zero as its second operand.
    pub fn divides_integers(op: Pointwise, compute: DType) -> bool {
        use Pointwise::{FloorDivide, Fmod, Remainder, TruncDivide};
        !compute.is_float() && matches!(op, FloorDivide | TruncDivide | Remainder | Fmod)
    }
}

impl<T: Number> Map<T> {
    fn new(formula: Option<(Pointwise, formulas::Kernel<T>)>, views: &[(&Layout, DType)]) -> Self {
        assert_eq!(views.len(), 1 + formula.map_or(1, |(op, _)| op.inputs().len()));
        let shape = &views[0].0.shape;
        assert!(views.iter().all(|(layout, _)| layout.shape == *shape));
        let mut planes = Axes::merged(shape.iter().enumerate().map(|(axis, &size)| Axis {
            size,
            strides: std::array::from_fn(|i| views.get(i).map_or(0, |view| view.0.strides[axis])),
        }));
        let (columns, rows) = (planes.take(0), planes.take(0));
        let is_plain = |(view, &(_, dtype)): (usize, &(_, DType))| {
            dtype == T::DTYPE && (columns.size == 1 || columns.strides[view] == 1)
        };
        let checks_divisor = formula.is_some_and(|(op, _)| Map::divides_integers(op, T::DTYPE));
        let is_flat = rows.size == 1 && !checks_divisor && views.iter().enumerate().all(is_plain);
        let dtypes = views.iter().map(|view| view.1).collect();
        Self { formula, dtypes, columns, rows, planes, is_flat, checks_divisor }
    }

    /// The columns and rows of the tiles, and a loop around those, once time is among them.
    fn loops(&self, time: Axis<VIEWS>) -> [Axis<VIEWS>; 3] {
        let joined = |inner: Axis<VIEWS>| match inner.size {
            1 => Some(time),
            size => (time.strides == inner.at(size, [0; VIEWS]))
                .then_some(Axis { size: size * time.size, ..inner }),
        };
        match (joined(self.columns), joined(self.rows)) {
            (Some(columns), _) => [columns, self.rows, Axis::UNIT],
            (_, Some(rows)) => [self.columns, rows, Axis::UNIT],
            _ if time.size > self.rows.size => [self.columns, time, self.rows],
            _ => [self.columns, self.rows, time],
        }
    }

    #[inline(never)]
    unsafe fn by_tiles(&self, call: &Call) -> Result<()> {
        let views: [Frames; VIEWS] =
            std::array::from_fn(|i| if i == 0 { call.output } else { call.inputs[i - 1] });
        let time = Axis { size: call.count(), strides: views.map(|view| view.step) };
        let [columns, rows, outer] = self.loops(time);
        let is_staged = self.formula.is_some() || self.dtypes[0] != self.dtypes[1];
        let most = if is_staged { TILE } else { usize::MAX };
        let width = columns.size.min(most);
        let height = rows.size.min(most / width);
        let stage = |view: usize| call.workspace.wrapping_add(view * TILE * size_of::<T>());
        let mut operands = std::array::from_fn(|input| StagedInput::new(stage(1 + input)));
        for plane in 0..self.planes.count() {
            for turn in 0..outer.size {
                let base = outer.at(turn, self.planes.offsets(plane));
                for row in (0..rows.size).step_by(height) {
                    for column in (0..columns.size).step_by(width) {
                        let offsets = columns.at(column, rows.at(row, base));
                        let tile = |view: usize| {
                            let (address, dtype) = (views[view].address, self.dtypes[view]);
                            let (row_stride, column_stride) =
                                (rows.strides[view], columns.strides[view]);
                            Tile { address, dtype, row_stride, column_stride }
                                .shifted(offsets[view])
                        };
                        let extent = Extent {
                            rows: height.min(rows.size - row),
                            columns: width.min(columns.size - column),
                        };
                        // SAFETY: the tiles lie within the frames, and fit the stages if they use
                        // any.
                        unsafe { self.one_tile(tile, extent, &mut operands, stage(0))? };
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn one_tile(
        &self,
        tile: impl Fn(usize) -> Tile,
        extent: Extent,
        operands: &mut [StagedInput; MAX_INPUTS],
        stage: *mut u8,
    ) -> Result<()> {
        let to = tile(0);
        // SAFETY: the caller's promise.
        unsafe {
            let Some((op, formula)) = self.formula else {
                transfer(tile(1), to, extent);
                return Ok(());
            };
            let mut inputs = [(std::ptr::null(), 0); MAX_INPUTS];
            for (input, operand) in operands[..self.dtypes.len() - 1].iter_mut().enumerate() {
                let values = operand.read::<T>(tile(1 + input), extent, false);
                let has_zero = self.checks_divisor && input == 1 && values.contains(&T::ZERO);
                ensure!(!has_zero, Value, "{}: integer division by zero", op.name());
                inputs[input].0 = values.as_ptr();
            }
            let is_direct = to.dtype == T::DTYPE && to.is_dense(extent);
            let dense = if is_direct { to } else { Tile::dense(stage, T::DTYPE, extent.columns) };
            let output = (dense.address.cast(), 0);
            formula(&Grid { inputs, output, rows: 1, columns: extent.len() });
            if !is_direct {
                transfer(dense, to, extent);
            }
        }
        Ok(())
    }
}

impl<T: Number> Kernel for Map<T> {
    fn workspace(&self) -> usize {
        self.formula.map_or(0, |_| self.dtypes.len() * TILE * size_of::<T>())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let size = self.columns.size;
        let mut views = call.inputs[..self.dtypes.len() - 1].iter().chain([&call.output]);
        // SAFETY: the caller's promise. Adjacent flat frames are one run of elements.
        unsafe {
            if !(self.is_flat && views.all(|view| view.step == size)) {
                return self.by_tiles(call);
            }
            let (output, columns) = (call.output.at::<T>(0), call.count() * size);
            let inputs = call.inputs.map(|input| (input.at::<T>(0).cast_const(), 0));
            match self.formula {
                Some((_, formula)) => {
                    formula(&Grid { inputs, output: (output, 0), rows: 1, columns })
                }
                None => output.copy_from_nonoverlapping(inputs[0].0, columns),
            }
        }
        Ok(())
    }
}

/// Copies a block whose three axes have the given sizes, and in each view the given strides.
///
/// # Safety
/// The first view must be readable and the second writable, with no element in common.
pub unsafe fn transfer_frames(dtype: DType, sizes: [usize; 3], views: [(*mut u8, [usize; 3]); 2]) {
    let [planes, rows, columns] = if sizes[2] == 1 { [2, 0, 1] } else { [0, 1, 2] };
    // Tiles are written fastest along their rows.
    let [rows, columns] =
        if views[1].1[columns] > views[1].1[rows] { [columns, rows] } else { [rows, columns] };
    for plane in 0..sizes[planes] {
        let [from, to] = views.map(|(address, strides)| {
            let (row_stride, column_stride) = (strides[rows], strides[columns]);
            Tile { address, dtype, row_stride, column_stride }.shifted(plane * strides[planes])
        });
        // SAFETY: the caller's promise.
        unsafe { transfer(from, to, Extent { rows: sizes[rows], columns: sizes[columns] }) };
    }
}
