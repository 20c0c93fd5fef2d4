//! A link, and the windows that have been registered with it.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Weak};

use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::link::{RecvLink, SendLink};
use crate::memory::{Region, Registrar};
use crate::peer::OpenHandle;
use crate::protocol::Buffer;

pub struct MrTable<L> {
    // First: nothing touches the regions once it is gone.
    pub link: L,
    regions: HashMap<u64, Mr>,
}

struct Mr(Arc<Region>);

/// What the two ends of a link have in common.
pub trait End {
    fn registrar(&self) -> &Registrar;
    fn prepare(&self, region: &Region);
    fn release(&self, region: &Region);
    fn abort(self, cause: Error);

    /// Only a sending link lets its peer open memory.
    fn open_handle(&self, _: &Region) -> Option<Weak<OpenHandle>> {
        None
    }
}

macro_rules! end {
    ($($link:ty { $($own:item)* })*) => {$(
        impl End for $link {
            fn registrar(&self) -> &Registrar {
                self.registrar()
            }

            fn prepare(&self, region: &Region) {
                self.prepare(region);
            }

            fn release(&self, region: &Region) {
                self.release(region);
            }

            fn abort(self, cause: Error) {
                <$link>::abort(&self, cause);
            }

            $($own)*
        }
    )*};
}
end! {
    SendLink {
        fn open_handle(&self, region: &Region) -> Option<Weak<OpenHandle>> {
            self.open_handle(region)
        }
    }
    RecvLink {}
}

impl<L: End> MrTable<L> {
    pub fn new(link: L) -> Self {
        let regions = HashMap::new();
        Self { link, regions }
    }

    /// Registers the window unless it is already. The window is then [released](Self::release), or the
    /// mrs dropped, before it goes.
    pub fn register(&mut self, window: &Window) -> Result<()> {
        if let Entry::Vacant(place) = self.regions.entry(window.identity()) {
            // SAFETY: the window lends its memory and its descriptor for that long.
            let region = unsafe { self.link.registrar().register(window.offer()) }?;
            self.link.prepare(&region);
            if let Some(handle) = self.link.open_handle(&region) {
                let mut handles = window.open_handles.lock();
                handles.retain(|it| it.strong_count() > 0);
                handles.push(handle);
            }
            place.insert(Mr(region));
        }
        Ok(())
    }

    /// The slice is no longer than a segment.
    pub fn locate(&mut self, slice: &LocalSlice) -> Result<Buffer> {
        self.register(&slice.window)?;
        let region = self.regions.get(&slice.window.identity());
        let (address, len) = (slice.address(), slice.size() as usize);
        (self.link.registrar()).locate(address, len, region.map(|region| &*region.0))
    }

    pub fn release(&mut self, window: &Window) {
        if let Some(region) = self.regions.remove(&window.identity()) {
            self.link.release(&region.0);
        }
    }

    pub fn abort(self, cause: Error) {
        self.link.abort(cause);
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.0.deregister();
    }
}
