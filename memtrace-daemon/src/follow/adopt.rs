//! Bringing processes that are already running into a tree, and into the scope of its probes.

use memtrace_core::{
    HeapMode, ImageId, TreeId, heap_mode,
    process::{Gap, Identity, Role},
};

use super::{
    FollowError, Membership,
    tree::{Root, Tree},
};
use crate::{
    engine,
    linux::{clock, process, worker::Stopped},
};

/// Adopts `root` and its descendants, one generation at a time, and says how many they are. A child that is forked
/// after its parent is done needs nothing.
pub fn with_descendants(
    members: &Membership,
    tree: &mut Tree,
    root: u32,
    role: Role,
) -> Result<u32, FollowError> {
    let image = one(members, tree, root, None, role)?.ok_or(FollowError::NoSuchProcess(root))?;
    let mut generation = vec![(root, image, clock::now())];
    let mut count = 1;
    while !generation.is_empty() && role != Role::Launcher {
        let children = process::children();
        for (parent, parent_image, done) in std::mem::take(&mut generation) {
            for &child in children.get(&parent).into_iter().flatten() {
                if child == std::process::id()
                    || members.maps.process(child).is_some_and(|it| it.tree != tree.id.0 || it.since > done)
                    || tree.requester.is_some_and(|user| process::owner(child) != Some(user))
                {
                    continue;
                }
                if let Some(image) = one(members, tree, child, Some(parent_image), Role::Program)? {
                    generation.push((child, image, clock::now()));
                    count += 1;
                }
            }
        }
    }
    Ok(count)
}

/// Makes a running process a member, if it is not one yet, and probes it. `None` if it has gone.
fn one(
    members: &Membership,
    tree: &mut Tree,
    pid: u32,
    parent: Option<ImageId>,
    role: Role,
) -> Result<Option<ImageId>, FollowError> {
    let mut events_of = None;
    if members.tree_of(pid).is_none() {
        let id = ImageId(members.new_id());
        // A selector's tree outlives its processes, so their events can't stay open until it ends.
        let own_events = matches!(tree.root, Root::Chosen(_)).then_some(id);
        let bare = Identity {
            parent,
            events_of: own_events,
            ..Identity::new(id, tree.id, tree.heap, pid, clock::now())
        };
        let identity = engine::identity(bare);
        // The pid may have changed hands since it was checked.
        if tree.requester.is_none_or(|user| identity.owner == Some(user)) && members.add(identity, role)? {
            events_of = own_events;
        }
    }
    let Some(image) = members.image_of(pid) else { return Ok(None) };
    members.report_mappings(tree.id, pid, image)?;
    tree.add_process(pid, events_of).map_err(|error| FollowError::Refused(pid, error))?;
    if role != Role::Launcher {
        members.add_gap(pid, image, Gap::AttachedLate);
    }
    Ok(Some(image))
}

/// Adopts a process that the tree's selector has chosen. Nobody has asked for it, so a failure is a gap or a warning.
pub fn chosen(members: &Membership, tree: &mut Tree, pid: u32) -> Result<(), Stopped> {
    let parent = process::parent(pid).and_then(|parent| members.image_of(parent));
    match one(members, tree, pid, parent, Role::Program) {
        Err(FollowError::Stopped(stopped)) => return Err(stopped),
        Err(error) => match members.image_of(pid) {
            Some(image) => members.add_gap(pid, image, Gap::ProbesRefused(error.to_string())),
            None => tracing::warn!("{error}"),
        },
        Ok(_) => {}
    }
    Ok(())
}

/// Opens books for a member of which the record of its start was lost.
pub fn recover(members: &Membership, tree: TreeId, pid: u32, image: ImageId) -> Result<(), Stopped> {
    let heap = members.maps.process(pid).map_or(HeapMode::Off, |member| heap_mode::decode(member.heap));
    members
        .open_books(engine::identity(Identity::new(image, tree, heap, pid, clock::now())), Role::Program)?;
    members.add_gap(pid, image, Gap::LostLifecycle);
    members.report_mappings(tree, pid, image)
}

/// Gives a member that has no probes those of its tree.
pub fn attach(members: &Membership, tree: &mut Tree, pid: u32, image: ImageId) {
    // By now the pid may be somebody else's.
    if members.tree_of(pid) == Some(tree.id)
        && let Err(error) = tree.add_process(pid, Some(image))
    {
        members.add_gap(pid, image, Gap::ProbesRefused(error.to_string()));
    }
}
