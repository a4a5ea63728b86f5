//! The link to a cluster: a client, the threads that call it, and the memory that it may touch.
//!
//! Mooncake's calls have no deadline, so they run on threads that a caller can walk away from. A call owns
//! its memory, and after a code that leaves a transfer running, the client owns it until it is destroyed.

use std::{
    collections::BTreeMap,
    ffi::CString,
    ops::{Deref, DerefMut, Range},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::code;
use crate::{
    Error, Result,
    error::{ensure, error},
    op::{Control, Lane, Loan, Pending, Workers},
    store::url::MooncakeUrl,
    sys::{
        self,
        map::Buffer,
        mooncake::{Api, Client, Setup, Transfer},
        sync::Mutex,
    },
};

const THREADS: usize = 8;
const SLAB_BYTES: u64 = 4 << 20;
/// Staging memory beyond this is freed when its call ends.
const KEPT_BYTES: usize = 64 << 20;
const REACH_TIMEOUT: Duration = Duration::from_secs(2);

/// Staging memory, which goes back to its link.
pub struct Slab {
    buffer: Option<Buffer>,
    link: Weak<Link>,
}

impl Deref for Slab {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl DerefMut for Slab {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let Some((buffer, link)) = self.buffer.take().zip(self.link.upgrade()) else { return };
        let mut free = link.free_slabs.lock();
        if free.iter().map(|other| other.len()).sum::<usize>() + buffer.len() <= KEPT_BYTES {
            free.push(buffer);
        } else if let Some(connection) = link.current.lock().clone() {
            let _ = link.calls.spawn(move || connection.unregister(addresses(&buffer).start));
        }
    }
}

pub fn addresses(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

/// A registered region that is used in place, and what keeps its operation from retiring.
pub type Lent = (Arc<Range<usize>>, Arc<Loan>);

/// All that a call's transfers may touch.
#[derive(Clone)]
pub struct Memory {
    pub slab: Arc<Slab>,
    pub lent: Vec<Lent>,
}

pub struct Connection {
    client: Option<Client>,
    /// The end of each range that has been offered to the client, by its start.
    registered: Mutex<BTreeMap<usize, usize>>,
    quarantine: Mutex<Vec<Memory>>,
    alive: Arc<()>,
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client.as_ref().expect("only drop takes the client")
    }
}

impl Connection {
    /// A refusal is left for the transfer to meet: over TCP it does no harm.
    fn register(&self, memory: &Range<usize>) {
        let mut registered = self.registered.lock();
        if registered.range(..=memory.start).next_back().is_none_or(|(_, &end)| end < memory.end)
            // SAFETY: a slab or a region is unregistered before it is unmapped.
            && unsafe { Client::register(self, memory) } == 0
        {
            registered.insert(memory.start, memory.end);
        }
    }

    fn unregister(&self, start: usize) {
        let mut registered = self.registered.lock();
        if registered.remove(&start).is_some() {
            Client::unregister(self, start);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // These drop in order, so the memory is free only once the client is gone.
        let remains = (self.client.take(), std::mem::take(self.quarantine.get_mut()), self.alive.clone());
        let _ = sys::thread::spawn("kvloft-mooncake", move || drop(remains));
    }
}

pub struct Link {
    url: MooncakeUrl,
    api: Api,
    calls: Workers,
    /// Puts that are stuck on a dead segment must leave threads for the rest.
    puts: Workers,
    current: Mutex<Option<Arc<Connection>>>,
    connecting: Mutex<()>,
    is_closed: AtomicBool,
    /// Each client holds a reference until it has been destroyed.
    clients: Arc<()>,
    free_slabs: Mutex<Vec<Buffer>>,
    regions: Mutex<Vec<Arc<Range<usize>>>>,
}

impl Link {
    pub fn load(url: &MooncakeUrl, control: &Control) -> Result<Arc<Self>> {
        let (calls, path) = (Workers::new("kvloft-mooncake", THREADS), url.library.clone());
        let api = calls.call(move || Api::load(&path))?.wait(control)??;
        ensure!(
            url.tenant.is_none() || api.has_tenants(),
            Unsupported,
            "the option tenant needs mooncake_store_setup_with_tenant, which {:?} lacks",
            url.library
        );
        Ok(Arc::new(Self {
            url: url.clone(),
            api,
            calls,
            puts: Workers::new("kvloft-mooncake", THREADS),
            current: Mutex::new(None),
            connecting: Mutex::new(()),
            is_closed: AtomicBool::new(false),
            clients: Arc::new(()),
            free_slabs: Mutex::default(),
            regions: Mutex::default(),
        }))
    }

    fn connect(&self) -> Result<Connection> {
        let url = &self.url;
        // Mooncake would try an absent master for 90 s, and not say what was wrong.
        let own_address = sys::net::connect(&url.master.host, url.master.port, REACH_TIMEOUT)
            .and_then(|stream| stream.local_addr())
            .map_err(|cause| Error::io("reach the master", cause))?;
        let text = |text: String| CString::new(text).unwrap_or_default();
        let (own_host, master) = (text(own_address.ip().to_string()), text(url.master.to_string()));
        let setup = Setup {
            host: url.host.as_ref().unwrap_or(&own_host),
            metadata: &url.metadata,
            segment_bytes: url.segment,
            buffer_bytes: url.buffer,
            protocol: &url.protocol,
            device: &url.device,
            master: &master,
            tenant: url.tenant.as_deref(),
        };
        let alive = self.clients.clone();
        let client = Some(Client::connect(self.api, &setup)?);
        Ok(Connection { client, registered: Mutex::default(), quarantine: Mutex::default(), alive })
    }

    fn connection(&self) -> Result<Arc<Connection>> {
        let _connecting = self.connecting.lock();
        if let Some(connection) = &*self.current.lock() {
            return Ok(connection.clone());
        }
        let check_open = || {
            self.is_closed
                .load(Relaxed)
                .then(|| error!(Cancelled, "the store has closed"))
                .map_or(Ok(()), Err)
        };
        let connection = Arc::new(check_open().and_then(|()| self.connect())?);
        let mut current = self.current.lock();
        check_open().map(|()| current.insert(connection).clone())
    }

    pub fn is_connected(&self) -> bool {
        self.current.lock().is_some()
    }

    /// Runs `call` on one of the link's threads, which connects first if it must.
    pub fn call<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        call: impl FnOnce(&Self, &Arc<Connection>) -> T + Send + 'static,
    ) -> Result<Pending<Result<T>>> {
        let (link, workers) = (self.clone(), if lane == Lane::Write { &self.puts } else { &self.calls });
        workers.call(move || link.connection().map(|connection| call(&link, &connection)))
    }

    /// Reads or writes values, and gives their codes. The transfers lie within `memory`.
    pub fn transfer(
        &self,
        connection: &Arc<Connection>,
        is_put: bool,
        transfers: &[&Transfer],
        memory: &Memory,
    ) -> Vec<i64> {
        connection.register(&addresses(&memory.slab));
        memory.lent.iter().for_each(|(region, _)| connection.register(region));
        // SAFETY: `memory` keeps the ranges valid, and is kept below for as long as they may be in use.
        let codes = unsafe { if is_put { connection.put(transfers) } else { connection.get(transfers) } };
        if !codes.iter().all(|&code| code::is_retired(code)) {
            connection.quarantine.lock().push(memory.clone());
            self.current.lock().take_if(|current| Arc::ptr_eq(current, connection));
        }
        codes
    }

    pub fn slab(self: &Arc<Self>, bytes: u64) -> Result<Slab> {
        let mut free = self.free_slabs.lock();
        let fitting = (0..free.len()).rev().filter(|&index| free[index].len() as u64 >= bytes);
        let kept = fitting.min_by_key(|&index| free[index].len()).map(|index| free.remove(index));
        drop(free);
        let buffer = kept.map_or_else(|| Buffer::new(bytes.max(SLAB_BYTES)), Ok)?;
        Ok(Slab { buffer: Some(buffer), link: Arc::downgrade(self) })
    }

    /// The registered region that holds a range.
    pub fn region_of(&self, memory: &Range<usize>) -> Option<Arc<Range<usize>>> {
        self.regions
            .lock()
            .iter()
            .find(|region| region.start <= memory.start && memory.end <= region.end)
            .cloned()
    }

    pub fn register(&self, memory: Range<usize>) {
        self.regions.lock().push(Arc::new(memory));
    }

    pub fn unregister(&self, memory: &Range<usize>, control: &Control) -> Result<()> {
        let mut regions = self.regions.lock();
        let Some(index) = regions.iter().rposition(|region| **region == *memory) else { return Ok(()) };
        ensure!(
            Arc::strong_count(&regions[index]) == 1,
            Busy,
            "the region is in use by an operation that has not retired"
        );
        regions.remove(index);
        drop(regions);
        let (start, connection) = (memory.start, self.current.lock().clone());
        // The threads may all be stuck on a dead peer, so they are asked only if the client may know it.
        let may_know = |connection: &Arc<Connection>| {
            connection.registered.try_lock().is_none_or(|known| known.contains_key(&start))
        };
        let Some(connection) = connection.filter(may_know) else { return Ok(()) };
        let unregistered =
            self.calls.call(move || connection.unregister(start)).and_then(|call| call.wait(control));
        unregistered.inspect_err(|_| self.register(memory.clone()))
    }

    /// Waits for the clients to be destroyed, since a process should not exit under one.
    pub fn close(&self, control: &Control) {
        self.is_closed.store(true, Relaxed);
        self.current.lock().take();
        let _ = control.retry(|wait| {
            std::thread::sleep(wait.min(Duration::from_millis(2)));
            (Arc::strong_count(&self.clients) == 1).then_some(())
        });
    }
}
