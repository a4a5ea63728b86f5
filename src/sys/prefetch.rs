//! Asks for a cache line before it is needed.

#[inline(always)]
pub fn prefetch<T>(place: *const T) {
    // SAFETY: a prefetch reads nothing and cannot fault, and every CPU of these kinds has it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(place.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
    }
}
