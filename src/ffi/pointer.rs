//! Reading and writing through a caller's pointers. `what` names the argument in errors.
//!
//! # Safety
//! For every function here, a pointer that is not null must be valid for the stated length and for
//! the length of the call, and text must end in a zero byte.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;

use crate::base::limits::ensure_memory;
use crate::base::{Result, ensure, error};
use crate::protocol::NameValues;

/// A place for one of a function's results.
pub struct Out<'a, T>(&'a mut MaybeUninit<T>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Result<()> {
        self.0.write(value);
        Ok(())
    }
}

fn check<T>(pointer: *const T, what: &str) -> Result<()> {
    ensure!(!pointer.is_null(), "the argument {what} is a null pointer");
    ensure!(pointer.is_aligned(), "the argument {what} is a misaligned pointer");
    Ok(())
}

/// Checks a result's place. Do so before any work that would be lost without one.
pub unsafe fn out<'a, T>(pointer: *mut T, what: &str) -> Result<Out<'a, T>> {
    check(pointer, what)?;
    Ok(Out(unsafe { &mut *pointer.cast() }))
}

/// The length of a list that a caller has passed.
fn checked_len<T>(pointer: *const T, len: impl TryInto<usize> + Display + Copy, what: &str) -> Result<usize> {
    let possible = len.try_into().ok().filter(|&len| len <= isize::MAX as usize / size_of::<T>());
    match possible.ok_or_else(|| error!("the length of {what} is {len}"))? {
        0 => Ok(0),
        len => check(pointer, what).map(|()| len),
    }
}

pub unsafe fn slice<'a, T>(
    pointer: *const T,
    len: impl TryInto<usize> + Display + Copy,
    what: &str,
) -> Result<&'a [T]> {
    match checked_len(pointer, len, what)? {
        0 => Ok(&[]),
        len => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}

pub unsafe fn slice_mut<'a, T>(
    pointer: *mut T,
    len: impl TryInto<usize> + Display + Copy,
    what: &str,
) -> Result<&'a mut [T]> {
    match checked_len(pointer, len, what)? {
        0 => Ok(&mut []),
        len => Ok(unsafe { std::slice::from_raw_parts_mut(pointer, len) }),
    }
}

/// Copies `len` bytes. The two ranges may overlap.
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize, what: &str) -> Result<()> {
    if len > 0 {
        check(from, what).and(check(to, what))?;
        unsafe { to.copy_from(from, len) };
    }
    Ok(())
}

pub unsafe fn bytes<'a>(pointer: *const c_char, what: &str) -> Result<&'a [u8]> {
    check(pointer, what).map(|()| unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

pub unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    str::from_utf8(unsafe { bytes(pointer, what) }?)
        .map_err(|_| error!("the argument {what} is not valid UTF-8"))
}

/// A list of texts.
pub unsafe fn texts<'a>(len: u32, list: *const *const c_char, what: &str) -> Result<Vec<&'a str>> {
    let list = unsafe { slice(list, len, what) }?;
    ensure_memory(64 * list.len())?;
    let each = format!("{what}[i]");
    list.iter().map(|&item| unsafe { text(item, &each) }).collect()
}

/// A list of texts, or none if it is null.
pub unsafe fn optional_texts<'a>(
    len: u32,
    list: *const *const c_char,
    what: &str,
) -> Result<Option<Vec<&'a str>>> {
    (!list.is_null()).then(|| unsafe { texts(len, list, what) }).transpose()
}

/// Structs of which there is only one version so far. Each begins with its size, as a `usize`.
pub unsafe fn versioned<'a, T>(pointer: *const T, len: u32, what: &str) -> Result<&'a [T]> {
    for at in 0..len as usize {
        // A struct may be shorter than ours, so nothing past its size is read before that has been checked.
        check(pointer, what)?;
        let (size, expected) = (unsafe { pointer.add(at).cast::<usize>().read() }, size_of::<T>());
        ensure!(size == expected, "the struct_size of {what} is {size}; this library expects {expected}");
    }
    unsafe { slice(pointer, len, what) }
}

/// Parallel lists of names and values.
pub unsafe fn settings(
    len: impl TryInto<usize> + Display + Copy,
    keys: *const *const c_char,
    values: *const *const c_char,
) -> Result<NameValues> {
    let pairs = unsafe { slice(keys, len, "keys")?.iter().zip(slice(values, len, "vals")?) };
    pairs
        .map(|(&key, &value)| unsafe {
            Ok((text(key, "keys[i]")?.to_owned(), text(value, "vals[i]")?.to_owned()))
        })
        .collect()
}

/// Text for C, cut at any zero byte.
pub fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

/// Keeps `text` until this thread next returns some, and returns its address.
pub fn returned_text(text: &str) -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    TEXT.set(c_string(text.as_bytes()));
    TEXT.with_borrow(|text| text.as_ptr())
}
