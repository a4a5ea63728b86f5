//! The kinds of state that a model has.

/// The numbers enter the identity: never renumber.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpaceKind {
    /// A page for each block. A length can be resumed from all the pages before it.
    #[default]
    Paged = 0,
    /// A checkpoint holds the whole state at a block's end, and is never encoded lossily.
    Recurrent = 1,
    /// A page for each block. A length can be resumed from the pages of its window.
    Window = 2,
    /// A sliding window that is captured whole, in checkpoints.
    Ring = 3,
    /// Outputs for media, keyed by their digests. It takes no part in a match.
    Encoder = 4,
}

impl SpaceKind {
    pub fn is_paged(self) -> bool {
        matches!(self, Self::Paged | Self::Window)
    }

    pub fn has_checkpoints(self) -> bool {
        matches!(self, Self::Recurrent | Self::Ring)
    }
}

/// One kind of state in a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub kind: SpaceKind,
    /// The engine raises this when the meaning of the space's bytes changes.
    pub version: u32,
    /// In tokens. 0 is the default.
    pub checkpoint_interval: u32,
    /// How many tokens a window attends to, its own included.
    pub window_tokens: u32,
    /// No prefix can be resumed, so the model starts warm only from a whole restored sequence.
    pub is_uncacheable: bool,
}

impl Space {
    pub fn of(kind: SpaceKind) -> Self {
        Self { kind, ..Self::default() }
    }
}
