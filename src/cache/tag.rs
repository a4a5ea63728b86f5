//! The number by which a full recording knows a sequence or a lease, so that a replay holds pages for as long.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::records::{action::Action, note_action};

/// It has no number, and costs nothing, until a record names it.
#[derive(Default)]
pub(super) struct Tag {
    handle: u32,
    number: u32,
}

impl Tag {
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Gives its number, which it gets now if it has none. The handle is its cache's.
    #[inline]
    pub fn issue(&mut self, handle: u32) -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        if self.number == 0 {
            (self.handle, self.number) = (handle, NEXT.fetch_add(1, Relaxed).max(1));
        }
        self.number
    }

    #[inline]
    fn note(&self, action: impl FnOnce(u32) -> Action) {
        if self.number != 0 {
            note_action(self.handle, || action(self.number));
        }
    }

    #[inline]
    pub fn lend_to(&self, other: &mut Self) {
        self.note(|holder| Action::Lend { holder, to: other.issue(self.handle) });
    }

    pub fn fork(&self) -> Self {
        let mut other = Self::default();
        self.note(|holder| Action::Fork { holder, to: other.issue(self.handle) });
        other
    }

    pub fn trim(&self, blocks: usize) {
        self.note(|holder| Action::Trim { holder, blocks: blocks as u32 });
    }
}

impl Drop for Tag {
    #[inline]
    fn drop(&mut self) {
        self.note(|holder| Action::Release { holder });
    }
}
