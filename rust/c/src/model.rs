//! Loading a model, and running it on whole inputs.

use std::ffi::{CStr, c_char, c_void};

use faltung::{DType, Device, ErrorKind, Frozen};

use crate::status::{Failure, Result, Status, guarded, present};
use crate::tensor::{self, Tensor};

/// A frozen model on the CPU. Any number of threads may use it at once.
pub struct Model {
    pub(crate) frozen: Frozen,
    pub(crate) inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// What a model takes and gives. Each tensor has the shape that it had in the example, a capacity
/// that holds this shape, and no data. They live as long as the model.
#[repr(C)]
pub struct ModelInfo {
    /// In the order of the arguments of `forward`.
    pub inputs: *const Tensor,
    /// How many inputs there are.
    pub input_count: usize,
    /// In the order in which `forward` returned them.
    pub outputs: *const Tensor,
    /// How many outputs there are.
    pub output_count: usize,
}

fn load(bytes: &[u8]) -> Result<*mut Model> {
    let frozen = Frozen::from_bytes(bytes, Device::Cpu).map_err(|error| match error.kind() {
        ErrorKind::Memory => error.into(),
        _ => Failure(Status::FaltungInvalidFile, error.to_string()),
    })?;
    let describe = |all: Vec<(DType, Vec<usize>)>| -> Result<Vec<_>> {
        all.iter().map(|(dtype, shape)| Tensor::describing(*dtype, shape)).collect()
    };
    let (inputs, outputs) = (describe(frozen.inputs())?, describe(frozen.outputs())?);
    Ok(Box::into_raw(Box::new(Model { frozen, inputs, outputs })))
}

/// The place for a new object, which holds null until there is one.
pub unsafe fn cleared<'a, T>(place: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    present((!place.is_null()).then_some(()), name)?;
    // SAFETY: the caller vouches for the place, which may hold anything so far.
    unsafe {
        place.write(std::ptr::null_mut());
        Ok(&mut *place)
    }
}

/// Loads the file at a path in UTF-8. On failure `*model` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_model_load(path: *const c_char, model: *mut *mut Model) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the place and for the text.
        let (model, path) = unsafe {
            (
                cleared(model, "model")?,
                present((!path.is_null()).then(|| CStr::from_ptr(path)), "path")?,
            )
        };
        let unreadable = |why: String| {
            Failure(Status::FaltungInvalidFile, format!("cannot read {path:?}: {why}"))
        };
        let name = path.to_str().map_err(|why| unreadable(why.to_string()))?;
        *model = load(&std::fs::read(name).map_err(|why| unreadable(why.to_string()))?)?;
        Ok(())
    })
}

/// Loads the contents of a file, which need not be aligned and are not needed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_model_load_memory(
    data: *const c_void,
    size: usize,
    model: *mut *mut Model,
) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the place and for the bytes.
        let (model, bytes) =
            unsafe { (cleared(model, "model")?, tensor::slice(data.cast(), size, "data")?) };
        *model = load(bytes)?;
        Ok(())
    })
}

/// Tells what the model takes and gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_model_describe(
    model: *const Model,
    info: *mut ModelInfo,
) -> Status {
    // SAFETY: the caller vouches for both.
    guarded(|| unsafe {
        let Model { inputs, outputs, .. } = present(model.as_ref(), "model")?;
        present((!info.is_null()).then_some(info), "info")?.write(ModelInfo {
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
        });
        Ok(())
    })
}

/// Runs the model on whole inputs, whose sizes may differ from the example's. It allocates, and
/// uses the threads that `faltung_set_num_threads` allows.
///
/// If an output has too little room the call fails, but all outputs get their shapes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_model_run(
    model: *const Model,
    inputs: *const Tensor,
    input_count: usize,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: the caller vouches for the pointers, and each tensor is checked before it is used.
    guarded(|| unsafe {
        let model = present(model.as_ref(), "model")?;
        let inputs = tensor::inputs(inputs, input_count, &model.inputs)?;
        let inputs = inputs.iter().map(|input| input.read()).collect::<Result<Vec<_>>>()?;
        let outputs = tensor::outputs(outputs, output_count, &model.outputs)?;
        let results = model.frozen.run(&inputs).map_err(|error| match Failure::from(error) {
            Failure(Status::FaltungUnsupported, why) => {
                Failure(Status::FaltungInvalidArgument, why)
            }
            failure => failure,
        })?;
        outputs
            .iter_mut()
            .zip(&results)
            .for_each(|(output, result)| output.set_shape(&result.shape()));
        outputs
            .iter()
            .enumerate()
            .try_for_each(|(index, output)| output.check_capacity("output", index))?;
        outputs.iter().zip(&results).try_for_each(|(output, result)| output.write(result))
    })
}

/// Frees a model. Its streams go on working. A null pointer is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn faltung_model_free(model: *mut Model) {
    // SAFETY: the caller got it from `load`, and gives it up.
    unsafe { free(model) }
}

pub unsafe fn free<T>(object: *mut T) {
    guarded(|| {
        // SAFETY: the caller vouches that it is a box.
        drop((!object.is_null()).then(|| unsafe { Box::from_raw(object) }));
        Ok(())
    });
}

/// Sets how many threads the whole process may use to load and run models and to make streams. The
/// default is all CPUs, and 1 starts no thread at all. Results do not depend on it.
#[unsafe(no_mangle)]
pub extern "C" fn faltung_set_num_threads(count: usize) -> Status {
    guarded(|| Ok(faltung::set_num_threads(count)?))
}
