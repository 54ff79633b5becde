//! Temporary memory that stays with its thread, and so in that thread's cache.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use super::exact::Check;
use super::host::Plain;
use super::memory::{ALIGN, Buffer, HUGE_PAGE, map_segment, unmap_segment};
use crate::base::Result;

/// More would not fit a core's own cache anyway.
const ROOM: usize = HUGE_PAGE;

/// A stack of bytes, mapped on first use.
struct Stack {
    start: Cell<usize>,
    used: Cell<usize>,
    /// How many pieces are in use. Room is given back from the top, or when none is left.
    pieces: Cell<usize>,
}

thread_local! {
    static STACK: Stack =
        const { Stack { start: Cell::new(0), used: Cell::new(0), pieces: Cell::new(0) } };
}

impl Stack {
    fn push(&self, bytes: usize) -> Option<usize> {
        if bytes > ROOM - self.used.get() {
            return None;
        }
        if self.start.get() == 0 {
            self.start.set(map_segment(ROOM)?);
        }
        self.pieces.set(self.pieces.get() + 1);
        Some(self.start.get() + self.used.replace(self.used.get() + bytes))
    }

    fn pop(&self, address: usize, bytes: usize) {
        self.pieces.set(self.pieces.get() - 1);
        if self.pieces.get() == 0 {
            self.used.set(0);
        } else if address + bytes == self.start.get() + self.used.get() {
            self.used.set(self.used.get() - bytes);
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.start.get() != 0 && self.pieces.get() == 0 {
            // SAFETY: `push` mapped it, and no piece is in use.
            unsafe { unmap_segment(self.start.get(), ROOM) };
        }
    }
}

/// Like a [`Buffer`], for the thread that made it.
pub struct Scratch<T> {
    first: *mut T,
    len: usize,
    /// Present if the thread's stack had no room.
    buffer: Option<Buffer<T>>,
}

fn bytes<T>(len: usize) -> usize {
    len.saturating_mul(size_of::<T>()).checked_next_multiple_of(ALIGN).unwrap_or(usize::MAX)
}

impl<T: Plain> Scratch<T> {
    pub fn new(len: usize) -> Result<Self> {
        let push = || STACK.try_with(|stack| stack.push(bytes::<T>(len))).ok().flatten();
        let (first, buffer) = match Check::wanted().is_none().then(push).flatten() {
            Some(address) => (address as *mut T, None),
            None => {
                let mut buffer = Buffer::new(len)?;
                (buffer.as_mut_ptr(), Some(buffer))
            }
        };
        Ok(Self { first, len, buffer })
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        if self.buffer.is_none() {
            _ = STACK.try_with(|stack| stack.pop(self.first as usize, bytes::<T>(self.len)));
        }
    }
}

impl<T: Plain> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: it has `len` aligned elements to itself, and any bits are a valid `Plain`.
        unsafe { std::slice::from_raw_parts(self.first, self.len) }
    }
}

impl<T: Plain> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.first, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_stay_apart_in_whatever_order_they_are_freed() {
        let mut pieces = Vec::<(u32, Scratch<u32>)>::new();
        for turn in 0..200 {
            let mut piece =
                Scratch::<u32>::new([0, 1, 1000, ROOM / 9, ROOM / 4][turn * 7 % 11 % 5]).unwrap();
            assert!(piece.as_ptr().addr().is_multiple_of(ALIGN) || Check::wanted().is_some());
            piece.fill(turn as u32);
            pieces.push((turn as u32, piece));
            while pieces.len() > turn * 5 % 7 {
                let (mark, piece) = pieces.remove(turn % pieces.len());
                assert!(piece.iter().all(|value| *value == mark));
            }
        }
        drop(pieces);
        assert_eq!(STACK.with(|stack| stack.used.get()), 0);
        assert!(Scratch::<u32>::new(usize::MAX / 2).is_err());
    }
}
