//! A link, and the areas that have been registered with it.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Weak};

use super::area::{Area, Span};
use crate::error::{Error, Result};
use crate::link::{RecvLink, SendLink};
use crate::memory::{Region, Registrar};
use crate::peer::OpenHandle;
use crate::protocol::Buffer;

pub struct Berth<L> {
    // First: nothing touches the regions once it is gone.
    pub link: L,
    regions: HashMap<u64, Moored>,
}

struct Moored(Arc<Region>);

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
                self.abort(cause);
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

impl<L: End> Berth<L> {
    pub fn new(link: L) -> Self {
        let regions = HashMap::new();
        Self { link, regions }
    }

    /// Registers the area unless it is already. The area is then [released](Self::release), or the
    /// berth dropped, before it goes.
    pub fn moor(&mut self, area: &Area) -> Result<()> {
        if let Entry::Vacant(place) = self.regions.entry(area.identity()) {
            // SAFETY: the area lends its memory and its descriptor for that long.
            let region = unsafe { self.link.registrar().register(area.offer()) }?;
            self.link.prepare(&region);
            if let Some(handle) = self.link.open_handle(&region) {
                let mut handles = area.open_handles.lock();
                handles.retain(|it| it.strong_count() > 0);
                handles.push(handle);
            }
            place.insert(Moored(region));
        }
        Ok(())
    }

    /// The span is no longer than a segment.
    pub fn locate(&mut self, span: &Span) -> Result<Buffer> {
        self.moor(&span.area)?;
        let region = self.regions.get(&span.area.identity());
        let (address, len) = (span.address(), span.size() as usize);
        (self.link.registrar()).locate(address, len, region.map(|region| &*region.0))
    }

    pub fn release(&mut self, area: &Area) {
        if let Some(region) = self.regions.remove(&area.identity()) {
            self.link.release(&region.0);
        }
    }

    pub fn abort(self, cause: Error) {
        self.link.abort(cause);
    }
}

impl Drop for Moored {
    fn drop(&mut self) {
        self.0.retire();
    }
}
