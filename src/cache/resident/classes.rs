//! Blocks by class mask and priority, and among them the tails that can be evicted.

use std::collections::BTreeSet;

use super::tree::{Id, Node};
use crate::{Result, error::ensure, policy::LEVELS};

const MAX_CLASSES: usize = 4096;

pub type ClassId = u16;
/// Blocks that no match finds, and whose pages wait to be handed back.
pub const PURGED: ClassId = 0;
/// The roots of tenants, which are no blocks.
pub const ROOTS: ClassId = 1;

/// What an engine says of the blocks that it publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    /// The engine's own mask, by which an eviction can choose.
    pub classes: u64,
    /// Lower priorities are evicted first.
    pub priority: i8,
}

impl Default for Marks {
    fn default() -> Self {
        Self { classes: 1, priority: 0 }
    }
}

#[derive(Default)]
pub struct Class {
    pub marks: Marks,
    pub blocks: usize,
    /// For each level, the unpinned blocks with no children, by last use: the order of their ranks.
    pub tails: [BTreeSet<(u64, Id)>; LEVELS],
}

pub struct Classes(pub Vec<Class>);

impl Classes {
    pub fn new() -> Self {
        Self(vec![Class::default(), Class::default()])
    }

    pub fn get(&mut self, class: ClassId) -> &mut Class {
        &mut self.0[usize::from(class)]
    }

    /// The class with these marks. One that is left with no blocks may be given to other marks.
    pub fn intern(&mut self, marks: Marks) -> Result<ClassId> {
        let first = usize::from(ROOTS) + 1;
        let position = |wanted: &dyn Fn(&Class) -> bool| self.0[first..].iter().position(wanted);
        let found = position(&|class| class.marks == marks).or_else(|| position(&|class| class.blocks == 0));
        let index = found.map_or(self.0.len(), |index| first + index);
        ensure!(
            index < first + MAX_CLASSES,
            Limit,
            "the resident blocks have {MAX_CLASSES} pairs of class mask and priority, which is the limit"
        );
        self.0.resize_with(self.0.len().max(index + 1), Class::default);
        self.0[index].marks = marks;
        Ok(index as ClassId)
    }

    pub fn list(&mut self, id: Id, node: &Node) {
        self.get(node.class).tails[usize::from(node.level)].insert((node.last_use, id));
    }

    pub fn unlist(&mut self, id: Id, node: &Node) {
        self.get(node.class).tails[usize::from(node.level)].remove(&(node.last_use, id));
    }

    /// The node must not be listed.
    pub fn reassign(&mut self, node: &mut Node, class: ClassId) {
        self.get(node.class).blocks -= 1;
        self.get(class).blocks += 1;
        node.class = class;
    }
}
