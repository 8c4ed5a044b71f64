//! Finding the files that belong to a binary, in the places where gdb looks.

use std::{
    fs::File,
    path::{Component, Path, PathBuf},
};

use crate::{build_id::BuildId, debuginfod::Debuginfod, elf::Elf, store::Store};

/// Where distributions install debug files.
pub const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// The longest file that is read from end to end for its checksum. A file of holes can have any length.
const MAX_CHECKSUMMED: usize = 1 << 30;

/// A program or a library.
pub struct Binary<'a> {
    /// As its process names it.
    pub path: &'a Path,
    /// Its identity, if it has one.
    pub build_id: Option<BuildId>,
    /// Without them, only its debug file can give names.
    pub contents: Option<&'a File>,
}

/// Where to look. The two functions must open nothing but plain files.
pub struct Search<'a> {
    /// Opens a path as the binary's process would.
    pub in_target: &'a dyn Fn(&Path) -> Option<File>,
    /// Opens a path of this machine. The binary has no say in the folder.
    pub on_host: &'a dyn Fn(&Path) -> Option<File>,
    /// Folders of this machine that come before the usual places.
    pub debug_folders: &'a [PathBuf],
    /// What it has fetched comes last. A search asks it for nothing more.
    pub debuginfod: Option<&'a Debuginfod>,
}

/// A path, and whose it is.
#[derive(Clone, PartialEq)]
pub enum Place {
    Target(PathBuf),
    Host(PathBuf),
}

impl Place {
    pub fn path(&self) -> &Path {
        let (Self::Target(path) | Self::Host(path)) = self;
        path
    }

    /// The place that a relative `path` in the file at this place stands for.
    pub fn beside(&self, path: &Path) -> Self {
        let path = self.path().with_file_name(path);
        if matches!(self, Self::Host(_)) { Self::Host(path) } else { Self::Target(path) }
    }
}

/// An ELF file, and where it was found.
#[derive(Clone)]
pub struct Found<'a> {
    pub place: Place,
    pub elf: Elf<'a>,
}

impl<'a> Found<'a> {
    pub(crate) fn of_binary(binary: &Binary, store: &'a Store) -> Option<Self> {
        Some(Self {
            place: Place::Target(binary.path.into()),
            elf: Elf::parse(store.map(binary.contents?)?)?,
        })
    }

    /// Whether it is the debug file of the binary. A stale one would give wrong lines.
    pub fn is_debug_file_of(&self, binary: &Binary, own: Option<&Elf>) -> bool {
        match (&binary.build_id, self.elf.build_id()) {
            (Some(wanted), Some(id)) => *wanted == id,
            _ => own.and_then(Elf::debug_link).is_some_and(|(_, checksum)| {
                self.elf.bytes.len() <= MAX_CHECKSUMMED && crc32fast::hash(self.elf.bytes) == checksum
            }),
        }
    }
}

/// The part of `path` that stays inside any folder that it is joined to.
fn contained(path: &Path) -> PathBuf {
    path.components().filter(|it| matches!(it, Component::Normal(_))).collect()
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Search<'_> {
    /// The ELF files at those `places` that have one.
    pub(crate) fn open<'s>(&self, places: Vec<Place>, store: &'s Store) -> impl Iterator<Item = Found<'s>> {
        places.into_iter().filter_map(move |place| {
            let file = match &place {
                Place::Target(path) => (self.in_target)(path),
                Place::Host(path) => (self.on_host)(path),
            };
            Some(Found { elf: Elf::parse(store.map(&file?)?)?, place })
        })
    }

    fn in_debug_folders(&self, path: &Path) -> impl Iterator<Item = Place> + use<'_> {
        let path = contained(path);
        self.debug_folders.iter().map(move |folder| Place::Host(folder.join(&path)))
    }

    fn in_all_folders(&self, path: &Path) -> impl Iterator<Item = Place> + use<'_> {
        self.in_debug_folders(path).chain([Place::Target(Path::new(SYSTEM_FOLDER).join(contained(path)))])
    }

    fn by_id(&self, id: &BuildId) -> impl Iterator<Item = Place> + use<'_> {
        let path = id.debug_path();
        let in_system = Path::new(SYSTEM_FOLDER).join(&path);
        // A folder may be the root of an unpacked package, or hold the file by itself.
        let loose = self
            .in_debug_folders(&in_system)
            .chain(self.in_debug_folders(path.file_name().unwrap_or_default().as_ref()));
        self.in_all_folders(&path).chain(loose).chain([Place::Host(in_system)])
    }

    fn fetched(&self, id: Option<&BuildId>) -> Option<Place> {
        Some(Place::Host(self.debuginfod?.path_of(id?)))
    }

    /// Where a binary's debug file may be, the best first.
    pub(crate) fn debug_places(&self, binary: &Binary, own: Option<&Elf>) -> Vec<Place> {
        let itself = Place::Target(binary.path.into());
        let mut places = Vec::from_iter(binary.build_id.iter().flat_map(|id| self.by_id(id)));
        if let Some((name, _)) = own.and_then(Elf::debug_link) {
            places.extend([itself.beside(name), itself.beside(&Path::new(".debug").join(name))]);
            places.extend(self.in_all_folders(itself.beside(name).path()).chain(self.in_all_folders(name)));
        }
        // A build's own folder has the binary from before it was stripped.
        if let Some(name) = binary.path.file_name().map(Path::new).filter(|_| binary.build_id.is_some()) {
            places.extend(
                self.in_debug_folders(&with_suffix(name, ".debug")).chain(self.in_debug_folders(name)),
            );
        }
        places.extend(self.fetched(binary.build_id.as_ref()));
        places.retain(|place| *place != itself);
        places
    }

    /// Where the dwz file may be that the file at `from` links to.
    pub(crate) fn supplement_places(&self, from: &Place, link: &Path, id: Option<&BuildId>) -> Vec<Place> {
        let mut places = Vec::from_iter(id.into_iter().flat_map(|id| self.by_id(id)));
        places.push(if link.is_absolute() { Place::Target(link.into()) } else { from.beside(link) });
        // Packages keep it in `.dwz`. Debian's link to that is absolute, and Fedora's starts from behind a symbolic link.
        let in_package = PathBuf::from_iter(link.iter().skip_while(|part| *part != ".dwz"));
        if in_package.file_name().is_some() {
            places.extend(self.in_all_folders(&in_package));
            places.push(Place::Host(Path::new(SYSTEM_FOLDER).join(contained(&in_package))));
        }
        if let Some(name) = link.file_name().map(Path::new) {
            places.extend(self.in_debug_folders(name).chain([from.beside(name)]));
        }
        places.extend(self.fetched(id));
        places
    }

    /// Where the `.dwp` may be of a binary whose debug information is at `from`.
    pub(crate) fn package_places(&self, binary: &Path, from: &Place) -> Vec<Place> {
        let path = with_suffix(binary, ".dwp");
        let Some(name) = path.file_name().map(Path::new) else { return Vec::new() };
        let mut places = vec![Place::Target(path.clone()), from.beside(name)];
        places.extend(from.path().file_name().map(|own| from.beside(&with_suffix(own.as_ref(), ".dwp"))));
        places.extend(self.in_all_folders(&path).chain(self.in_all_folders(name)));
        places.dedup();
        places
    }

    /// Where the `.dwo` may be that the compiler has written to `path`, as it ran in `folder`.
    pub(crate) fn split_places(&self, binary: &Path, folder: &Path, path: &Path) -> Vec<Place> {
        let itself = Place::Target(binary.into());
        let mut places = vec![itself.beside(&folder.join(path)), itself.beside(path)];
        places.extend(self.in_debug_folders(path));
        if let Some(name) = path.file_name().map(Path::new) {
            places.extend(self.in_debug_folders(name).chain([itself.beside(name)]));
        }
        places
    }

    /// Opens each file that may belong to the binary, apart from the `.dwo` files, and checks none of them. That lets
    /// [`Self::in_target`] keep those of a file system that may be gone by the time that names are needed.
    pub fn visit(&self, binary: &Binary) {
        let store = Store::new(0);
        let Some(own) = Found::of_binary(binary, &store) else { return };
        let debug_files = Vec::from_iter(self.open(self.debug_places(binary, Some(&own.elf)), &store));
        for Found { place, elf } in debug_files.iter().chain([&own]).filter(|it| it.elf.has_dwarf()) {
            let mut places = self.package_places(binary.path, place);
            if let Some((link, id)) = elf.supplement_link() {
                places.extend(self.supplement_places(place, link, id.as_ref()));
            }
            self.open(places, &store).for_each(drop);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_in_a_targets_file_leads_out_of_the_hosts_debug_folders() {
        let folders = [PathBuf::from("/debug")];
        let search =
            Search { in_target: &|_| None, on_host: &|_| None, debug_folders: &folders, debuginfod: None };
        let binary = Path::new("/app/server");
        let from = Place::Target(binary.into());
        for link in ["/etc/shadow", "../../etc/shadow", ".dwz/../../../etc/shadow"].map(Path::new) {
            let places =
                [search.supplement_places(&from, link, None), search.split_places(binary, link, link)];
            for place in places.iter().flatten().filter(|it| matches!(it, Place::Host(_))) {
                let path = place.path();
                assert!(path.starts_with("/debug") || path.starts_with(SYSTEM_FOLDER), "{path:?}");
                assert!(path.components().all(|it| it != Component::ParentDir), "{path:?}");
            }
        }
    }
}
