//! The CUDA driver API, loaded when it is first needed.
//!
//! Each call makes its context current and puts the thread's own back. None uses the default stream.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::{Arc, OnceLock},
};

use libloading::Library;

use crate::{
    Error, ErrorKind, Result,
    error::{ensure, error},
};

const LIBRARY: &str = "libcuda.so.1";

// From cuda.h.
const SUCCESS: c_int = 0;
const ERROR_OUT_OF_MEMORY: c_int = 2;
const ERROR_NOT_READY: c_int = 600;
const POINTER_CONTEXT: c_int = 1;
const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
const CAPTURE_MODE_RELAXED: c_int = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const HOST_ALLOC_PORTABLE: c_uint = 1;
const HOST_ALLOC_DEVICE_MAP: c_uint = 2;

/// One of the driver's opaque objects.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Handle(*mut c_void);

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

const NULL: Handle = Handle(ptr::null_mut());

macro_rules! driver {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Driver {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
            _library: Library,
        }

        impl Driver {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: these are the types that cuda.h gives these symbols.
                unsafe {
                    let library = Library::new(LIBRARY)?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

driver! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuStreamSynchronize(Handle);
    cuStreamDestroy_v2(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventDestroy_v2(Handle);
    cuMemHostAlloc(*mut Handle, usize, c_uint);
    cuMemFreeHost(Handle);
    cuModuleLoadData(*mut Handle, *const c_char);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuModuleUnload(Handle);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    );
}

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

impl Driver {
    fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        let start = || {
            let driver = Self::load().map_err(|cause| {
                let detail = std::error::Error::source(&cause).map_or(cause.to_string(), ToString::to_string);
                error!(Unsupported, "cannot load the CUDA driver: {detail}")
            })?;
            // SAFETY: it takes no memory.
            unsafe { call!(driver, cuInit(0)) }
                .map_err(|cause| error!(Unsupported, "there is no usable CUDA device: {cause}"))?;
            Ok(driver)
        };
        DRIVER.get_or_init(start).as_ref().map_err(Error::clone)
    }

    fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver gives a static string, or NULL for a code that it does not know.
        let name = unsafe {
            (self.cuGetErrorName)(code, &raw mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = if code == ERROR_OUT_OF_MEMORY { ErrorKind::NoSpace } else { ErrorKind::Io };
        Err(Error::new(kind, format_args!("{call} failed with {} ({code})", name.to_string_lossy())))
    }

    /// In the default mode, a wait on this thread would ruin a graph that another one is capturing.
    fn beside_captures<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is a live integer.
        let mut exchange = || unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
        let is_relaxed = exchange().is_ok();
        let result = calls();
        if is_relaxed {
            exchange()?;
        }
        result
    }

    /// Safety: the event is live.
    unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        // SAFETY: by this function's contract.
        self.beside_captures(|| match unsafe { (self.cuEventQuery)(event) } {
            ERROR_NOT_READY => Ok(false),
            code => self.check("cuEventQuery", code).map(|()| true),
        })
    }

    /// The context that owns a byte of device memory, if one does, and its device.
    fn owner(&self, address: u64) -> Result<(Handle, c_int)> {
        let (mut context, mut memory_type, mut ordinal): (_, c_uint, c_int) = (NULL, 0, 0);
        let mut asked = [POINTER_CONTEXT, POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL];
        let mut answers: [*mut c_void; 3] =
            [(&raw mut context).cast(), (&raw mut memory_type).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each answer has its attribute's type.
        unsafe { call!(self, cuPointerGetAttributes(3, asked.as_mut_ptr(), answers.as_mut_ptr(), address)) }?;
        ensure!(memory_type == MEMORY_TYPE_DEVICE, Invalid, "address {address:#x} is not CUDA device memory");
        Ok((context, ordinal))
    }
}

/// The context in which some device memory can be reached.
pub struct Context {
    driver: &'static Driver,
    handle: Handle,
    /// The device whose primary context this holds a reference to.
    retained: Option<c_int>,
}

impl Context {
    /// Checks that the first and last bytes lie on the device.
    pub fn of_memory(first: u64, last: u64, ordinal: u32) -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        let owners = [driver.owner(first)?, driver.owner(last)?];
        for (_, found) in owners {
            ensure!(
                found as u32 == ordinal,
                Invalid,
                "the memory is on device {found}, not device {ordinal}"
            );
        }
        let (mut handle, mut retained) = (owners[0].0, None);
        // Memory from cuMemMap or cuMallocAsync belongs to a device and to no context.
        if handle == NULL {
            // SAFETY: both results go to live variables.
            unsafe {
                let device = retained.insert(0);
                call!(driver, cuDeviceGet(device, ordinal as c_int))?;
                call!(driver, cuDevicePrimaryCtxRetain(&raw mut handle, *device))?;
            }
        }
        Ok(Arc::new(Self { driver, handle, retained }))
    }

    pub fn is(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    fn enter<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let (driver, mut popped) = (self.driver, NULL);
        // SAFETY: a context outlives the memory that is registered from it.
        unsafe { call!(driver, cuCtxPushCurrent_v2(self.handle)) }?;
        let result = driver.beside_captures(|| calls(driver));
        // SAFETY: the result goes to a live variable.
        let left = unsafe { call!(driver, cuCtxPopCurrent_v2(&raw mut popped)) };
        result.and_then(|value| left.map(|()| value))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this value retained it.
        self.retained.map(|device| unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(device) });
    }
}

/// Something that kvloft made in a context, and the call that ends it.
struct Object {
    context: Arc<Context>,
    handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Object {
    fn new(
        context: &Arc<Context>,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
        create: impl FnOnce(&Driver, *mut Handle) -> Result<()>,
    ) -> Result<Self> {
        context.enter(|driver| {
            let mut handle = NULL;
            create(driver, &raw mut handle)?;
            Ok(Self { context: context.clone(), handle, destroy })
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle. A context that has failed frees nothing until it ends.
        let _ = self.context.enter(|_| Ok(unsafe { (self.destroy)(self.handle) }));
    }
}

/// A stream of the highest priority that does not synchronise with the default one.
pub struct Stream(Object);

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the results go to live variables.
        let create = |driver: &Driver, stream| unsafe {
            let (mut least, mut greatest) = (0, 0);
            call!(driver, cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest))?;
            call!(driver, cuStreamCreateWithPriority(stream, STREAM_NON_BLOCKING, greatest))
        };
        Object::new(context, context.driver.cuStreamDestroy_v2, create).map(Self)
    }

    /// An event that happens when the work enqueued so far is done.
    pub fn mark(&self) -> Result<Event> {
        let context = &self.0.context;
        // SAFETY: the result goes to a live variable.
        let event = Object::new(context, context.driver.cuEventDestroy_v2, |driver, event| unsafe {
            call!(driver, cuEventCreate(event, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING))
        })?;
        // SAFETY: both are live, and of one context.
        context.enter(|driver| unsafe { call!(driver, cuEventRecord(event.handle, self.0.handle)) })?;
        Ok(Event(event))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.0.context.enter(|driver| unsafe { call!(driver, cuStreamSynchronize(self.0.handle)) })
    }
}

pub struct Event(Object);

impl Event {
    pub fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.0.context.enter(|driver| unsafe { driver.has_happened(self.0.handle) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.0.context.enter(|driver| unsafe { call!(driver, cuEventSynchronize(self.0.handle)) })
    }

    /// This stays in the caller's context, which says what a NULL stream means.
    pub fn hold_back(&self, stream: EngineStream) -> Result<()> {
        // SAFETY: the event is live, and so is the stream by its constructor's contract.
        unsafe { call!(self.0.context.driver, cuStreamWaitEvent(stream.0, self.0.handle, 0)) }
    }
}

/// An engine's `CUevent` or `cudaEvent_t`.
#[derive(Clone, Copy, Debug)]
pub struct EngineEvent(Handle);

impl EngineEvent {
    /// # Safety
    /// The event stays live while this value is in use.
    pub unsafe fn new(event: *mut c_void) -> Self {
        Self(Handle(event))
    }

    pub(crate) fn has_happened(self) -> Result<bool> {
        // SAFETY: by `new`'s contract.
        unsafe { Driver::get()?.has_happened(self.0) }
    }
}

/// An engine's `CUstream` or `cudaStream_t`.
#[derive(Clone, Copy, Debug)]
pub struct EngineStream(Handle);

impl EngineStream {
    /// # Safety
    /// The stream stays live while this value is in use.
    pub unsafe fn new(stream: *mut c_void) -> Self {
        Self(Handle(stream))
    }
}

/// Page-locked memory. Under unified addressing, every device reaches it at the host's address.
pub struct PinnedMemory(Object);

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, size: usize) -> Result<Self> {
        // SAFETY: the result goes to a live variable.
        let create = |driver: &Driver, start| unsafe {
            call!(driver, cuMemHostAlloc(start, size, HOST_ALLOC_PORTABLE | HOST_ALLOC_DEVICE_MAP))
        };
        Object::new(context, context.driver.cuMemFreeHost, create).map(Self)
    }

    pub fn start(&self) -> *mut u8 {
        self.0.handle.0.cast()
    }
}

pub struct Kernel {
    module: Object,
    function: Handle,
}

impl Kernel {
    pub fn load(context: &Arc<Context>, ptx: &CStr, name: &CStr) -> Result<Self> {
        let mut function = NULL;
        // SAFETY: both texts end in NUL, and the results go to live variables.
        unsafe {
            let module = Object::new(context, context.driver.cuModuleUnload, |driver, module| {
                call!(driver, cuModuleLoadData(module, ptx.as_ptr()))
            })?;
            context.enter(|driver| {
                call!(driver, cuModuleGetFunction(&raw mut function, module.handle, name.as_ptr()))
            })?;
            Ok(Self { module, function })
        }
    }

    /// Safety: the kernel takes these 64-bit arguments, and what it touches stays valid until it has run.
    pub unsafe fn launch<const N: usize>(
        &self,
        stream: &Stream,
        (blocks, threads): (u32, u32),
        mut arguments: [u64; N],
    ) -> Result<()> {
        let mut arguments = arguments.each_mut().map(|argument| ptr::from_mut(argument).cast::<c_void>());
        let (function, stream, arguments) = (self.function, stream.0.handle, arguments.as_mut_ptr());
        // SAFETY: by this function's contract. The driver copies the arguments before it returns.
        self.module.context.enter(|driver| unsafe {
            call!(
                driver,
                cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, ptr::null_mut())
            )
        })
    }
}
