//! Telling the kernel which interpreter a process has.

use memtrace_common::python::Loaded;

use super::{Engine, Need, Request};
use crate::{
    process::{ImageId, Mapping, gap::Gap, python::ObjectAllocator, running, text},
    stack::python::Finding,
};

impl Engine {
    /// Called for each mapping, on this thread, since Python starts to run within milliseconds of being loaded.
    pub(super) fn look_for_python(&mut self, id: ImageId, mapping: &Mapping) {
        let (Some(image), Some((file, offset))) = (self.running.get_mut(&id), &mapping.file) else { return };
        // A second interpreter in a process lies idle, since the dynamic linker binds every call to the first.
        if image.python.as_ref().is_some_and(|(first, _)| first.id != file.id) {
            return;
        }
        let build = match file.python() {
            Finding::NotPython => return,
            Finding::Unreadable(why) => {
                return image.note(Gap::PythonUnreadable(text::path(&file.path), why.clone()));
            }
            Finding::Python(build) => build,
        };
        let Some(anchor) = build.interpreter.anchor_in(mapping.start, mapping.end, *offset) else { return };
        let loaded = Loaded { file_key: file.stamp.key(), anchor };
        self.maps.add_interpreter(loaded.file_key, build.interpreter);
        self.maps.set_loaded(id.0, Some(loaded));
        if image.python.replace((file.clone(), loaded)).is_none() {
            (self.request)(Request::For(image.identity.tree, Need::Libraries(id)));
        }

        let identity = &mut image.identity;
        let setting = running::variable(identity.pid, "PYTHONMALLOC")
            .filter(|_| self.maps.is_running(identity.pid, id.0));
        identity.objects = match setting {
            _ if build.free_threaded => Some(ObjectAllocator::FreeThreaded),
            Some(setting) => Some(ObjectAllocator::chosen_by(&setting, &identity.command)),
            // It has gone already. Its environment was most likely its parent's.
            None => identity.objects.or(Some(ObjectAllocator::Pymalloc)),
        };
    }
}
