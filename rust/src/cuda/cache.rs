//! Compiled kernels on disk.
//!
//! An entry starts with a checksum and appears by renaming, so no process reads a cut or corrupt
//! one. The cache only saves time: any failure to use it is ignored.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs, io, process};

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::base::Result;

pub struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    pub fn from_environment() -> Self {
        let named = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let caches = named("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let root = named("FALTUNG_CACHE_DIR").or_else(|| Some(caches?.join("faltung")));
        Self { folder: root.map(|root| root.join("kernels")) }
    }

    /// Whether there is an entry, sound or not.
    pub fn has(&self, recipe: &str) -> bool {
        self.folder.as_ref().is_some_and(|folder| entry(folder, recipe).1.exists())
    }

    /// The image for a `recipe`, which must name everything that goes into it.
    pub fn get_or_build(
        &self,
        recipe: &str,
        build: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return build() };
        let (key, path) = entry(folder, recipe);
        let checksum = |image: &[u8]| xxh3_128_with_seed(image, key as u64).to_le_bytes();
        if let Some((stored, image)) = fs::read(&path).unwrap_or_default().split_first_chunk()
            && *stored == checksum(image)
        {
            return Ok(image.to_vec());
        }
        let image = build()?;
        _ = fs::create_dir_all(folder)
            .and_then(|()| publish(&path, &[&checksum(&image), &*image].concat()));
        Ok(image)
    }
}

fn entry(folder: &Path, recipe: &str) -> (u128, PathBuf) {
    let key = xxh3_128(recipe.as_bytes());
    (key, folder.join(format!("{key:032x}")))
}

fn publish(path: &Path, bytes: &[u8]) -> io::Result<()> {
    static DRAFTS: AtomicUsize = AtomicUsize::new(0);
    let draft = path.with_extension(format!("{}-{}", process::id(), DRAFTS.fetch_add(1, Relaxed)));
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        _ = fs::remove_file(&draft);
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_or_folder_only_costs_a_build() {
        let folder = env::temp_dir().join(format!("faltung-cache-test-{}", process::id()));
        let cache = Cache { folder: Some(folder.clone()) };
        let get =
            |cache: &Cache, built| cache.get_or_build("recipe", || Ok(vec![built; 40])).unwrap()[0];
        assert_eq!([get(&cache, 1), get(&cache, 2)], [1, 1]);
        let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&entry).unwrap();
        for damaged in [&[], &whole[..10], &whole[..30], &[&whole[..55], &[9]].concat()] {
            fs::write(&entry, damaged).unwrap();
            assert_eq!([get(&cache, 3), get(&cache, 4)], [3, 3]);
        }
        let unwritable = Cache { folder: Some(entry.join("below a file")) };
        assert_eq!([get(&unwritable, 5), get(&unwritable, 6)], [5, 6]);
        fs::remove_dir_all(folder).unwrap();
    }
}
