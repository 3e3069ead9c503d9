//! A safe wrapper for the library of the graph erf_mask. For another graph, change the six `link_name`s.

use std::ffi::{c_void, CStr, CString};
use std::os::{raw::c_char, unix::ffi::OsStrExt};
use std::{fmt, num::NonZeroI32, path::Path, ptr};

#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Mode {
    Cpu = 0,
    Hybrid = 1,
    Strict = 2,
}

/// One of the header's `npuseal_status` numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Error(pub NonZeroI32);

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stats {
    pub npu_frames: u64,
    pub cpu_frames: u64,
    pub failed_frames: u64,
    pub npu_starts: u32,
    /// Why the NPU is no longer used.
    pub failure: Option<Error>,
}

#[repr(C)]
struct Options {
    mode: Mode,
    folder: *const c_char,
    cpu: Option<unsafe extern "C" fn(*mut c_void, *const c_void, *mut c_void) -> i32>,
    context: *mut c_void,
}

extern "C" {
    #[link_name = "npuseal_erf_mask_create"]
    fn create(options: &Options, handle: &mut *mut c_void) -> i32;
    #[link_name = "npuseal_erf_mask_infer"]
    fn infer(handle: *mut c_void, input: *const u8, input_size: usize, output: *mut u8, output_size: usize) -> i32;
    #[link_name = "npuseal_erf_mask_reset"]
    fn reset(handle: *mut c_void) -> i32;
    #[link_name = "npuseal_erf_mask_stats"]
    fn stats(handle: *mut c_void, stats: &mut Stats) -> i32;
    #[link_name = "npuseal_erf_mask_destroy"]
    fn destroy(handle: *mut c_void) -> i32;
    #[link_name = "npuseal_erf_mask_message"]
    fn message(status: i32) -> *const c_char;
}

const NO_FOLDER: i32 = 2;

fn check(status: i32) -> Result<(), Error> {
    NonZeroI32::new(status).map_or(Ok(()), |status| Err(Error(status)))
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: every number has a message, which is a constant of the library.
        formatter.write_str(&unsafe { CStr::from_ptr(message(self.0.get())) }.to_string_lossy())
    }
}

impl std::error::Error for Error {}

/// An open graph. It is closed when it is dropped.
pub struct Graph(*mut c_void);

// SAFETY: any thread may use a handle, and `&mut self` keeps its calls from overlapping.
unsafe impl Send for Graph {}

impl Graph {
    /// `folder` is the published folder, which holds graph.nb.
    pub fn open(folder: &Path, mode: Mode) -> Result<Self, Error> {
        let folder = CString::new(folder.as_os_str().as_bytes()).map_err(|_| check(NO_FOLDER).unwrap_err())?;
        let options = Options { mode, folder: folder.as_ptr(), cpu: None, context: ptr::null_mut() };
        let mut handle = ptr::null_mut();
        // SAFETY: the folder's name outlives the call, and the library does not keep it.
        check(unsafe { create(&options, &mut handle) })?;
        Ok(Self(handle))
    }

    /// Runs one frame. A slice of the wrong length is an error.
    pub fn infer(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the library checks both lengths, and the borrows keep the slices apart.
        check(unsafe { infer(self.0, input.as_ptr(), input.len(), output.as_mut_ptr(), output.len()) })
    }

    /// Starts a new stream: the graph's state, if it has any, is real zero again.
    pub fn reset(&mut self) -> Result<(), Error> {
        // SAFETY: the handle is open.
        check(unsafe { reset(self.0) })
    }

    pub fn stats(&mut self) -> Result<Stats, Error> {
        let mut found = Stats::default();
        // SAFETY: `Stats` has the layout of `npuseal_stats`; a failure of 0 is `None`.
        check(unsafe { stats(self.0, &mut found) }).map(|()| found)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and nothing can use it after this.
        unsafe { destroy(self.0) };
    }
}
