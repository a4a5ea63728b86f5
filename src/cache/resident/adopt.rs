//! The pages of a restored sequence, while a lease keeps them for the request that goes on from it.

use std::sync::Arc;

use super::Resident;
use crate::Result;

/// Dropping it leaves its pages for the next evictions to hand back.
pub struct Adopted {
    resident: Arc<Resident>,
    /// Which slots, and a page.
    pages: Vec<(Option<usize>, u32)>,
}

impl Resident {
    /// Takes pages, each with its space, all or none.
    pub fn adopt(self: &Arc<Self>, pages: &[(u32, u32)]) -> Result<Adopted> {
        let placed = pages.iter().map(|&(space, page)| Ok((self.slots_of(space as usize)?, page)));
        let pages = placed.collect::<Result<Vec<_>>>()?;
        self.with(|tree| {
            for (claimed, &(index, page)) in pages.iter().enumerate() {
                if let Err(error) = tree.owned_in(index).claim(&[page], &[]) {
                    pages[..claimed].iter().for_each(|&(index, page)| tree.owned_in(index).flip(page));
                    return Err(error);
                }
            }
            pages.iter().for_each(|&(index, _)| tree.owned_in(index).adopted += 1);
            Ok(())
        })?;
        Ok(Adopted { resident: self.clone(), pages })
    }
}

impl Adopted {
    fn end(&mut self, is_consumed: bool) {
        // A torn tree hands out no page again.
        let _ = self.resident.with(|tree| {
            for (index, page) in self.pages.drain(..) {
                let owned = tree.owned_in(index);
                owned.adopted -= 1;
                if is_consumed { owned.flip(page) } else { owned.loose.push(page) }
            }
            Ok(())
        });
    }

    /// The pages are the engine's again at once.
    pub fn give_back(mut self) {
        self.end(true);
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        self.end(false);
    }
}
