//! Loading DWARF's sections, and those that `-gsplit-dwarf` has left in `.dwo` and `.dwp` files.

use std::{cell::OnceCell, path::Path};

use addr2line::SplitDwarfLoad;
use gimli::{Dwarf, DwarfPackage, SectionId};

use crate::{
    bytes::Bytes,
    elf::{self, Elf},
    missing::Missing,
    search::{Found, Place, Search},
    store::Store,
};

/// The sections that functions and lines are in. The others, such as variables' locations, are not unpacked.
const NEEDED: [SectionId; 12] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugCuIndex,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugTuIndex,
];

/// A package's index has each unit's share of these too, and is refused if they are missing.
const INDEXED: [SectionId; 5] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTypes,
];

/// Sections that claim to take more than this are damaged, and more memory would not help.
const MAX_PLAUSIBLE: u64 = 64 << 30;

/// How a kind of file names its sections.
type Naming = fn(SectionId) -> Option<&'static str>;

/// A function that gives each of the file's sections, if there is room for them all.
fn loader<'a>(
    found: &Found<'a>,
    naming: Naming,
    store: &'a Store,
) -> Result<impl Fn(SectionId) -> gimli::Result<Bytes<'a>> + use<'a>, Missing> {
    let elf: Elf<'a> = found.elf;
    let is_package = elf.section(".debug_cu_index").is_some();
    let wanted = move || NEEDED.into_iter().chain(INDEXED.into_iter().filter(move |_| is_package));
    let section = move |id| elf.section(naming(id).filter(|_| wanted().any(|it| it == id))?);
    match wanted().filter_map(section).map(|it| it.unpacked_len()).fold(0, u64::saturating_add) {
        len if len > MAX_PLAUSIBLE => Err(damaged(found)),
        len if len > store.room() => Err(Missing::Memory),
        _ => Ok(move |id| {
            let bytes = section(id).map_or(Some(&[][..]), |it| it.read(store));
            Ok(Bytes::new(bytes.ok_or(gimli::Error::Io)?))
        }),
    }
}

pub fn damaged(found: &Found) -> Missing {
    Missing::Damaged(found.place.path().into())
}

/// The debug information of a binary, of its debug file or of a supplement.
pub fn load<'a>(found: &Found<'a>, store: &'a Store) -> Result<Dwarf<Bytes<'a>>, Missing> {
    let mut dwarf = Dwarf::load(loader(found, |id| Some(id.name()), store)?).map_err(|_| damaged(found))?;
    // After dwz, many units share one table. Each would otherwise keep a copy.
    dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
    Ok(dwarf)
}

/// Finds the rest of a binary's skeleton units.
pub struct SplitFiles<'a> {
    pub store: &'a Store,
    pub search: &'a Search<'a>,
    pub binary: &'a Path,
    /// Where the skeletons are.
    pub place: Place,
    pub packages: OnceCell<Vec<Result<DwarfPackage<Bytes<'a>>, Missing>>>,
}

impl<'a> SplitFiles<'a> {
    pub fn load(&self, wanted: &SplitDwarfLoad<Bytes<'a>>) -> Result<Dwarf<Bytes<'a>>, Missing> {
        let packages = self.packages.get_or_init(|| {
            let places = self.search.package_places(self.binary, &self.place);
            self.search.open(places, self.store).map(|found| self.package(&found)).collect()
        });
        let in_package = |it: &DwarfPackage<_>| it.find_cu(wanted.dwo_id, &wanted.parent).ok()?;
        let [folder, path] =
            [wanted.comp_dir, wanted.path].map(|it| elf::path(it.map_or(&[], |it| it.slice())));
        let in_own_file = || {
            let places = self.search.split_places(self.binary, folder, path);
            self.search.open(places, self.store).find_map(|found| self.unit(&found, wanted))
        };
        packages.iter().flatten().find_map(in_package).or_else(in_own_file).ok_or_else(|| {
            let of_package = packages.iter().find_map(|it| it.as_ref().err().cloned());
            of_package.unwrap_or_else(|| Missing::SplitFile(folder.join(path)))
        })
    }

    fn package(&self, found: &Found<'a>) -> Result<DwarfPackage<Bytes<'a>>, Missing> {
        let sections = loader(found, SectionId::dwo_name, self.store)?;
        DwarfPackage::load(sections, Bytes::new(&[])).map_err(|_| damaged(found))
    }

    /// `None` unless the file is from the same compilation as the skeleton.
    fn unit(&self, found: &Found<'a>, wanted: &SplitDwarfLoad<Bytes<'a>>) -> Option<Dwarf<Bytes<'a>>> {
        let mut dwarf = Dwarf::load(loader(found, SectionId::dwo_name, self.store).ok()?).ok()?;
        dwarf.make_dwo(&wanted.parent);
        let id = dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id;
        (id == Some(wanted.dwo_id)).then_some(dwarf)
    }
}
