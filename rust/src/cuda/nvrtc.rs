//! NVRTC, NVIDIA's run-time compiler.
//!
//! It is bound by hand: cudarc cannot load it from a path, nor ask it for machine code.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use parking_lot::Mutex;

use super::driver::Driver;
use crate::base::{Result, bail, ensure, error};

/// Each major version that works, and where its wheel puts it.
const VERSIONS: [(i32, &str); 2] = [(12, "nvidia/cuda_nvrtc/lib"), (13, "nvidia/cu13/lib")];

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the folders in which Python packages are installed, so that NVRTC's wheel is found.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    *PACKAGE_FOLDERS.lock() = folders;
}

type NvrtcProgram = *mut c_void;
type Texts = *const *const c_char;
type GetSize = unsafe extern "C" fn(NvrtcProgram, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(NvrtcProgram, *mut u8) -> c_int;

pub struct Nvrtc {
    pub version: (i32, i32),
    /// Compute capabilities, as `10 * major + minor`.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(
        *mut NvrtcProgram,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(NvrtcProgram, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut NvrtcProgram) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    ptx: (GetSize, GetBytes),
    _libraries: (Library, Option<Library>),
}

/// What to compile for.
pub enum Target {
    Machine(c_int),
    /// For a GPU that is newer than the compiler. The driver does the rest.
    Ptx(c_int),
}

impl Target {
    pub fn architecture(&self) -> c_int {
        let (Self::Machine(architecture) | Self::Ptx(architecture)) = self;
        *architecture
    }

    pub fn option(&self) -> String {
        match self {
            // Hopper's own instructions need the suffix.
            Self::Machine(90) => "-arch=sm_90a".into(),
            Self::Machine(architecture) => format!("-arch=sm_{architecture}"),
            Self::Ptx(architecture) => format!("-arch=compute_{architecture}"),
        }
    }
}

impl Nvrtc {
    /// A failure is not remembered, since the wheel may be installed in the meantime.
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        let newest = Driver::get()?.version / 1000;
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        let found = Self::find(newest)?;
        Ok(NVRTC.get_or_init(|| found))
    }

    fn find(newest: i32) -> Result<Self> {
        const ADVICE: &str = "install it with: pip install nvidia-cuda-nvrtc-cu12";
        let mut too_new = None;
        for path in candidates()? {
            let Ok(nvrtc) = Self::open(path) else { continue };
            match nvrtc.version.0 {
                major if major > newest => too_new = Some(major),
                12.. => return Ok(nvrtc),
                _ => {}
            }
        }
        if let Some(major) = too_new {
            bail!(
                Device,
                "NVRTC {major} needs a newer NVIDIA driver; update that, or for NVRTC 12 {ADVICE}"
            );
        }
        bail!(Device, "the GPU needs NVRTC 12 or 13, which was not found; {ADVICE}")
    }

    fn open(path: PathBuf) -> std::result::Result<Self, libloading::Error> {
        type GetNumbers = unsafe extern "C" fn(*mut c_int) -> c_int;
        type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        // SAFETY: the library is NVRTC, whose functions have these signatures. They live as long as
        // it does, and the list of architectures gets the room that it asks for.
        unsafe {
            let library = Library::new(&path)?;
            let (mut version, mut count) = ((0, 0), 0);
            library.get::<GetVersion>("nvrtcVersion")?(&mut version.0, &mut version.1);
            library.get::<GetNumbers>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.get::<GetNumbers>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            // NVRTC opens this by name, and in some wheels does not look beside itself.
            let builtins = format!("libnvrtc-builtins.so.{}.{}", version.0, version.1);
            let builtins = Library::new(path.with_file_name(builtins)).ok();
            Ok(Self {
                version,
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                ptx: (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?),
                _libraries: (library, builtins),
            })
        }
    }

    pub fn target(&self, (major, minor): (usize, usize)) -> Result<Target> {
        let wanted = (10 * major + minor) as c_int;
        match self.architectures.iter().copied().filter(|&known| known <= wanted).max() {
            Some(known) if known == wanted => Ok(Target::Machine(known)),
            Some(known) => Ok(Target::Ptx(known)),
            None => Err(error!(
                Device,
                "the GPU has compute capability {major}.{minor}, which is too old for NVRTC {}; \
                 nvidia-cuda-nvrtc-cu12 takes 5.0 and later",
                self.version.0
            )),
        }
    }

    /// Returns what the driver loads, and the compiler's messages. `files` are names and texts.
    pub fn compile(
        &self,
        source: &str,
        files: &[(&str, &str)],
        options: &[String],
        target: &Target,
    ) -> Result<(Vec<u8>, String)> {
        let source = CString::new(source).expect("kernels hold no zero bytes");
        let names = CStrings::new(files.iter().map(|file| file.0));
        let texts = CStrings::new(files.iter().map(|file| file.1));
        let flags = CStrings::new(options.iter().map(String::as_str));
        let mut program = null_mut();
        // SAFETY: the strings outlive the program, the counts are the arrays', and each result is
        // read into as many bytes as NVRTC asks for.
        let (status, image, log) = unsafe {
            let (source, count) = (source.as_ptr(), files.len() as c_int);
            let status = (self.create)(
                &mut program,
                source,
                c"kernel.cu".as_ptr(),
                count,
                texts.get(),
                names.get(),
            );
            ensure!(status == 0, Device, "NVRTC could not start a compilation (status {status})");
            let status = (self.compile)(program, options.len() as c_int, flags.get());
            let read = |(size_of, read): (GetSize, GetBytes)| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 && read(program, bytes.as_mut_ptr()) != 0 {
                    bytes.clear();
                }
                bytes
            };
            let image = read(if matches!(target, Target::Ptx(_)) { self.ptx } else { self.cubin });
            let log = read(self.log);
            (self.destroy)(&mut program);
            (status, image, log)
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').trim().to_owned();
        ensure!(
            status == 0 && !image.is_empty(),
            Device,
            "NVRTC failed with status {status} on\n{}\n{log}",
            source.to_string_lossy()
        );
        Ok((image, log))
    }
}

/// Where NVRTC may be, best first: the user's choice alone, or else wheels, toolkits and the
/// system's search path.
fn candidates() -> Result<Vec<PathBuf>> {
    if let Some(path) = env::var_os("FALTUNG_NVRTC").filter(|path| !path.is_empty()) {
        let path = PathBuf::from(path);
        ensure!(path.is_file(), Device, "FALTUNG_NVRTC names {}, which is no file", path.display());
        return Ok(vec![path]);
    }
    let file = |major| format!("libnvrtc.so.{major}");
    let mut paths = Vec::new();
    for (major, place) in VERSIONS {
        paths.extend(
            PACKAGE_FOLDERS.lock().iter().map(|folder| folder.join(place).join(file(major))),
        );
    }
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    for root in toolkits.map(PathBuf::from).chain(["/usr/local/cuda".into()]) {
        for folder in ["lib64", "lib"] {
            paths.extend(VERSIONS.map(|(major, _)| root.join(folder).join(file(major))));
        }
    }
    // An empty entry must not stand for the working directory.
    paths.retain(|path| path.is_absolute());
    paths.extend(VERSIONS.map(|(major, _)| file(major).into()));
    Ok(paths)
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let texts: Vec<_> = texts.map(|text| CString::new(text).expect("no zero bytes")).collect();
        Self { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts }
    }

    fn get(&self) -> Texts {
        self.pointers.as_ptr()
    }
}
