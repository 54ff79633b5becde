//! Padding and resizing. Each output position reads a few input positions that depend on sizes
//! alone, so these ops are a table for each axis.

mod blend;
mod pad;
mod resize;
mod table;

pub use pad::Pad;
pub use resize::Resize;
