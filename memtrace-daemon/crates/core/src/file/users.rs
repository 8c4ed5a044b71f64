//! Who uses each file, so that it is closed, and its probes are taken off, when the last of them has gone.

use std::sync::Arc;

use hashbrown::HashMap;

use super::{Coverage, MappedFile, Part};
use crate::{FileId, TreeId};

/// A file in one tree.
struct Use {
    file: Arc<MappedFile>,
    /// The images that use it, and one more if it is `expected`.
    users: usize,
    expected: Option<Expected>,
    coverage: [Coverage; 2],
}

/// For how long a file counts as used, although no process may have mapped it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    /// Until one of the tree's processes has mapped it.
    UntilFirstUse,
    /// For as long as the tree is followed.
    Always,
}

/// A file in all trees.
struct Open {
    file: Arc<MappedFile>,
    users: usize,
    /// Whether one of them has had its heap traced.
    with_heap: bool,
}

/// A file that is no longer to be kept open.
pub struct Unused {
    pub file: Arc<MappedFile>,
    pub with_heap: bool,
}

#[derive(Default)]
pub struct FileUsers {
    trees: HashMap<TreeId, HashMap<FileId, Use>>,
    open: HashMap<FileId, Open>,
    /// Since when each file has had no user in a tree or, with no tree, anywhere.
    idle: HashMap<(Option<TreeId>, FileId), (Arc<MappedFile>, u64)>,
}

impl FileUsers {
    /// Must be called for each file that may have been opened, whether or not it gets a user.
    pub fn note_open(&mut self, file: &Arc<MappedFile>, time: u64) {
        self.open.entry(file.id).or_insert_with(|| {
            self.idle.insert((None, file.id), (file.clone(), time));
            Open { file: file.clone(), users: 0, with_heap: false }
        });
    }

    fn entry(&mut self, tree: TreeId, file: &Arc<MappedFile>) -> &mut Use {
        let new = || Use { file: file.clone(), users: 0, expected: None, coverage: Default::default() };
        self.trees.entry(tree).or_default().entry(file.id).or_insert_with(new)
    }

    /// Adds a user, and returns the file's coverage in its tree.
    pub fn add(&mut self, tree: TreeId, file: &Arc<MappedFile>, with_heap: bool) -> [Coverage; 2] {
        let entry = self.entry(tree, file);
        let coverage = entry.coverage.clone();
        // The first user takes the place of the expectation.
        let more = usize::from(entry.expected.take_if(|it| *it == Expected::UntilFirstUse).is_none());
        entry.users += more;
        let is_first = entry.users == 1;
        let open =
            self.open.entry(file.id).or_insert_with(|| Open { file: file.clone(), users: 0, with_heap });
        open.users += more;
        open.with_heap |= with_heap;
        if is_first {
            self.idle.remove(&(Some(tree), file.id));
            self.idle.remove(&(None, file.id));
        }
        coverage
    }

    pub fn expect(&mut self, tree: TreeId, file: &Arc<MappedFile>, expected: Expected) {
        if self.entry(tree, file).expected.is_none() {
            self.add(tree, file, false);
            self.entry(tree, file).expected = Some(expected);
        }
    }

    pub fn is_used(&self, file: FileId) -> bool {
        self.open.get(&file).is_some_and(|open| open.users > 0)
    }

    pub fn is_expected(&self, tree: TreeId, file: FileId) -> bool {
        self.trees.get(&tree).and_then(|files| files.get(&file)).is_some_and(|entry| entry.expected.is_some())
    }

    pub fn remove(&mut self, tree: TreeId, file: FileId, time: u64) {
        let Some(entry) = self.trees.get_mut(&tree).and_then(|files| files.get_mut(&file)) else { return };
        entry.users -= 1;
        if entry.users == 0 {
            self.idle.insert((Some(tree), file), (entry.file.clone(), time));
        }
        self.subtract(file, 1, time);
    }

    fn subtract(&mut self, file: FileId, users: usize, time: u64) {
        if let Some(open) = self.open.get_mut(&file).filter(|_| users > 0) {
            open.users -= users;
            if open.users == 0 {
                self.idle.insert((None, file), (open.file.clone(), time));
            }
        }
    }

    pub fn remove_tree(&mut self, tree: TreeId, time: u64) {
        for (file, entry) in self.trees.remove(&tree).unwrap_or_default() {
            self.idle.remove(&(Some(tree), file));
            self.subtract(file, entry.users, time);
        }
    }

    /// The files that the tree uses or expects.
    pub fn in_tree(&self, tree: TreeId) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.trees
            .get(&tree)
            .into_iter()
            .flat_map(HashMap::values)
            .filter(|it| it.users > 0)
            .map(|it| &it.file)
    }

    pub fn coverage(&self, tree: TreeId, file: FileId, part: Part) -> &Coverage {
        let entry = self.trees.get(&tree).and_then(|files| files.get(&file));
        entry.map_or(&Coverage::None, |entry| &entry.coverage[part as usize])
    }

    pub fn set_coverage(
        &mut self,
        tree: TreeId,
        file: &Arc<MappedFile>,
        part: Part,
        coverage: Coverage,
        time: u64,
    ) {
        let entry = self.entry(tree, file);
        entry.coverage[part as usize] = coverage;
        // Its users can be gone before the probes are on.
        if entry.users == 0 {
            self.idle.entry((Some(tree), file.id)).or_insert_with(|| (file.clone(), time));
        }
    }

    /// Forgets those of a tree's `files` that still have no user, and returns them. Their probes can then go.
    pub fn give_up(&mut self, tree: TreeId, mut files: Vec<FileId>) -> Vec<FileId> {
        let Some(uses) = self.trees.get_mut(&tree) else { return files };
        files.retain(|file| uses.get(file).is_none_or(|entry| entry.users == 0));
        for file in &files {
            uses.remove(file);
        }
        files
    }

    /// The files that have no user in some tree. One can come up several times.
    pub fn idle(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.idle.values().map(|(file, _)| file)
    }

    /// Takes out the idle files for which `is_due` holds, given since when each has been idle. Returns those to close,
    /// and for each tree those that have probes to [give up](Self::give_up).
    pub fn take_idle(
        &mut self,
        is_due: impl Fn(FileId, u64) -> bool,
    ) -> (Vec<Unused>, HashMap<TreeId, Vec<FileId>>) {
        let due = self.idle.extract_if(|_, (file, since)| is_due(file.id, *since));
        let mut unused = Vec::new();
        let mut probed = HashMap::<_, Vec<_>>::new();
        for (tree, file) in Vec::from_iter(due.map(|(key, _)| key)) {
            match tree {
                None => unused.extend(
                    self.open.remove(&file).map(|it| Unused { file: it.file, with_heap: it.with_heap }),
                ),
                Some(tree)
                    if Part::traced(true)
                        .any(|it| matches!(self.coverage(tree, file, it), Coverage::Since(_))) =>
                {
                    probed.entry(tree).or_default().push(file)
                }
                Some(tree) => drop(self.give_up(tree, vec![file])),
            }
        }
        (unused, probed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SECOND, file::FileTable};

    const LINGER: u64 = SECOND / 2;

    const A: TreeId = TreeId(1);
    const B: TreeId = TreeId(2);

    /// How many files are to be closed, and the trees that are to take probes off.
    fn due(users: &mut FileUsers, time: u64) -> (usize, Vec<TreeId>) {
        let (unused, probed) = users.take_idle(|_, since| since + LINGER <= time);
        (unused.len(), probed.into_keys().collect())
    }

    #[test]
    fn probes_go_with_a_trees_last_user_and_the_file_with_the_last_of_all() {
        let file = FileTable::default().name_only("lib".into());
        let mut users = FileUsers::default();
        for tree in [A, B] {
            assert_eq!(users.add(tree, &file, true)[0], Coverage::None);
        }
        users.set_coverage(A, &file, Part::Heap, Coverage::Since(5), 5);
        users.remove(A, file.id, SECOND);
        assert_eq!(due(&mut users, SECOND + LINGER - 1), (0, vec![]));
        assert_eq!(due(&mut users, SECOND + LINGER), (0, vec![A]));

        // A user that comes before the probes are off keeps them.
        assert_eq!(users.add(A, &file, true)[0], Coverage::Since(5));
        assert_eq!(users.give_up(A, vec![file.id]), []);
        users.remove(A, file.id, 2 * SECOND);
        users.remove_tree(B, 2 * SECOND);
        assert_eq!(due(&mut users, 3 * SECOND), (1, vec![A]));
        assert_eq!(users.give_up(A, vec![file.id]), [file.id]);
        assert_eq!(Arc::strong_count(&file), 1);
    }

    #[test]
    fn an_expected_file_waits_for_its_first_user_and_goes_with_it() {
        let file = FileTable::default().name_only("lib".into());
        let mut users = FileUsers::default();
        users.note_open(&file, 0);
        users.expect(A, &file, Expected::UntilFirstUse);
        assert_eq!(due(&mut users, 100 * SECOND), (0, vec![]));
        users.add(A, &file, true);
        users.remove(A, file.id, 100 * SECOND);
        assert_eq!(users.take_idle(|_, _| true).0.len(), 1);
    }
}
