//! Which pages of a space are the cache's.

use bytemuck::allocation::try_zeroed_vec;

use super::NO_PAGE;
use crate::{
    Result,
    error::{ensure, error},
};

pub struct Owned {
    bits: Vec<u64>,
    /// With 0, every block has `NO_PAGE`.
    n_pages: u32,
    /// Pages that hold nothing any more, and wait to be handed back.
    pub loose: Vec<u32>,
    /// How many pages the leases of adopted sequences have.
    pub adopted: usize,
}

impl Owned {
    pub fn new(n_pages: u32) -> Result<Self> {
        let bits = try_zeroed_vec((n_pages as usize).div_ceil(64));
        let bits =
            bits.map_err(|()| error!(NoSpace, "there is no memory to keep track of {n_pages} pages"))?;
        Ok(Self { bits, n_pages, loose: Vec::new(), adopted: 0 })
    }

    #[inline]
    pub fn check_free(&self, page: u32) -> Result<()> {
        if page >= self.n_pages {
            let n_pages = self.n_pages;
            ensure!(n_pages == 0, Invalid, "page {page} is outside a pool of {n_pages} pages");
            return Ok(());
        }
        let is_free = self.bits[page as usize / 64] >> (page % 64) & 1 == 0;
        ensure!(is_free, Invalid, "page {page} holds another resident block, or is listed twice");
        Ok(())
    }

    pub fn flip(&mut self, page: u32) {
        if let Some(word) = self.bits.get_mut(page as usize / 64) {
            *word ^= 1 << (page % 64);
        }
    }

    /// Marks the pages as the cache's, all or none, but for those that `resident` has in the same place.
    pub fn claim(&mut self, pages: &[u32], resident: &[u32]) -> Result<()> {
        let is_new = |&(index, page): &(usize, &u32)| *page == NO_PAGE || resident.get(index) != Some(page);
        let new = || pages.iter().enumerate().filter(is_new);
        for (claimed, (_, &page)) in new().enumerate() {
            if let Err(error) = self.check_free(page) {
                new().take(claimed).for_each(|(_, &page)| self.flip(page));
                return Err(error);
            }
            self.flip(page);
        }
        Ok(())
    }

    /// How many loose pages, up to `most`, could be handed back now.
    pub fn waiting(&self, most: usize, is_busy: impl Fn(u32) -> bool) -> usize {
        self.loose.iter().rev().filter(|&&page| !is_busy(page)).take(most).count()
    }

    /// Hands back loose pages until `freed` has `most`.
    pub fn hand_back(&mut self, most: usize, is_busy: impl Fn(u32) -> bool, freed: &mut Vec<u32>) {
        for index in (0..self.loose.len()).rev() {
            if freed.len() >= most {
                break;
            }
            if !is_busy(self.loose[index]) {
                let page = self.loose.swap_remove(index);
                self.flip(page);
                freed.push(page);
            }
        }
    }
}
