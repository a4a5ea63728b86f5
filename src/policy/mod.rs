//! What to evict, as functions over plain data.

/// The unit of the policy's clock, in nanoseconds. Ticks since 1970 fit in 56 bits until the year 2116.
pub const TICK_NANOS: u64 = 64;

const TIME_BITS: u32 = 56;

/// What is known of an entry's use.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// In ticks.
    pub last_use: u64,
    pub priority: i8,
}

/// The lowest rank goes first: by priority, then least recently used. A use never lowers a rank.
pub fn rank(usage: Usage) -> u64 {
    let class = (i64::from(usage.priority) - i64::from(i8::MIN)) as u64;
    class << TIME_BITS | usage.last_use.min((1 << TIME_BITS) - 1)
}
