//! Giving tasks to threads, and giving up on those that have stalled.

use std::{
    cell::Cell,
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
};

use hashbrown::HashMap;
use rustix::{
    process::{getpid, getpriority_process, setpriority_process},
    thread::gettid,
};

use super::{
    task::{Callback, Group, Item, Priority, Task},
    watch::{self, Progress},
};
use crate::linux::memory;

/// How many of a group's tasks may want a CPU at once.
const MAX_AWAKE: usize = 4;

/// How many threads wait for more work.
const MAX_IDLE: usize = 4;

/// A task that a thread has.
struct Running {
    id: u64,
    item: Item,
    /// Once the thread has begun.
    tid: Option<i32>,
    progress: Progress,
    has_stalled: bool,
    on_stall: Option<Callback>,
}

/// The tasks of one group.
#[derive(Default)]
struct Lane {
    waiting: VecDeque<Task>,
    running: Vec<Running>,
}

/// What a thread is given.
struct Assignment {
    id: u64,
    group: Group,
    priority: Priority,
    work: Callback,
}

#[derive(Default)]
struct Scheduler {
    lanes: HashMap<Group, Lane>,
    idle: Vec<mpsc::Sender<Assignment>>,
    last_id: u64,
    is_watched: bool,
}

static SCHEDULER: LazyLock<Mutex<Scheduler>> = LazyLock::new(Mutex::default);

/// Wakes the thread that watches the others.
static HAS_WORK: Condvar = Condvar::new();

thread_local! {
    static IS_POOL_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub fn is_pool_thread() -> bool {
    IS_POOL_THREAD.get()
}

fn lock() -> MutexGuard<'static, Scheduler> {
    SCHEDULER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether so many of a group's tasks have stalled that it takes no more.
pub fn is_refusing(group: Group) -> bool {
    let stalled = |lane: &Lane| lane.running.iter().filter(|it| it.has_stalled).count();
    lock().lanes.get(&group).is_some_and(|lane| stalled(lane) >= group.max_threads())
}

pub fn submit(task: Task) {
    let group = task.subject.group;
    let mut scheduler = lock();
    let waiting = &mut scheduler.lanes.entry(group).or_default().waiting;
    let place = match task.priority {
        Priority::Urgent => waiting.partition_point(|it| matches!(it.priority, Priority::Urgent)),
        Priority::Normal => waiting.len(),
    };
    waiting.insert(place, task);
    if !scheduler.is_watched {
        scheduler.is_watched = thread::Builder::new().name("pool-watch".into()).spawn(watch_all).is_ok();
    }
    HAS_WORK.notify_one();
    dispatch(scheduler, group);
}

/// Starts or refuses as many of a group's tasks as it can. Dropping a task can submit another, so the lock goes first.
fn dispatch(mut scheduler: MutexGuard<Scheduler>, group: Group) {
    let refused = scheduler.start_waiting(group);
    drop(scheduler);
    refused.into_iter().filter_map(|task| task.on_stall).for_each(|on_stall| on_stall());
}

impl Lane {
    fn is_blocked(&self, task: &Task) -> bool {
        let mut stalled = self.running.iter().filter(|it| it.has_stalled);
        stalled.clone().count() >= task.subject.group.max_threads()
            || stalled.any(|it| it.item != Item::Any && it.item == task.subject.item)
    }

    fn is_free(&self, item: Item) -> bool {
        item == Item::Any || !self.running.iter().any(|it| it.item == item && it.progress.is_asleep())
    }

    fn has_room(&self, group: Group) -> bool {
        let awake = self.running.iter().filter(|it| !it.progress.is_asleep()).count();
        awake < MAX_AWAKE && self.running.len() < group.max_threads()
    }

    /// Takes out the tasks that would only stall too.
    fn refuse_blocked(&mut self) -> Vec<Task> {
        if !self.running.iter().any(|it| it.has_stalled) {
            return Vec::new();
        }
        let all = std::mem::take(&mut self.waiting).into_iter();
        let (refused, kept): (Vec<_>, Vec<_>) =
            all.partition(|task| task.on_stall.is_some() && self.is_blocked(task));
        self.waiting = kept.into();
        refused
    }
}

impl Scheduler {
    /// Returns the tasks that are refused.
    fn start_waiting(&mut self, group: Group) -> Vec<Task> {
        let Some(lane) = self.lanes.get_mut(&group) else { return Vec::new() };
        let mut refused = lane.refuse_blocked();
        while lane.has_room(group)
            && let Some(next) = lane.waiting.iter().position(|task| lane.is_free(task.subject.item))
        {
            let Some(thread) = self.idle.pop().or_else(spawn_thread) else {
                // With no thread to be had, those that can't be refused are tried again at the next look.
                let can_be_refused = |task: &Task| task.on_stall.is_some();
                let (unserved, kept): (Vec<_>, Vec<_>) = lane.waiting.drain(..).partition(can_be_refused);
                refused.extend(unserved);
                lane.waiting = kept.into();
                break;
            };
            let Some(Task { subject, priority, work, on_stall }) = lane.waiting.remove(next) else { break };
            self.last_id += 1;
            let id = self.last_id;
            let progress = Progress::default();
            lane.running.push(Running {
                id,
                item: subject.item,
                tid: None,
                progress,
                has_stalled: false,
                on_stall,
            });
            // A thread keeps its receiver for as long as it is among the idle ones.
            let _ = thread.send(Assignment { id, group, priority, work });
        }
        if lane.running.is_empty() && lane.waiting.is_empty() {
            self.lanes.remove(&group);
        }
        refused
    }

    fn running(&mut self) -> impl Iterator<Item = &mut Running> {
        self.lanes.values_mut().flat_map(|lane| &mut lane.running)
    }
}

fn spawn_thread() -> Option<mpsc::Sender<Assignment>> {
    let (sender, assignments) = mpsc::channel();
    let own = sender.clone();
    thread::Builder::new().name("pool".into()).spawn(move || serve(&own, assignments)).ok()?;
    Some(sender)
}

/// The body of each of the pool's threads. `own` sends to `assignments`.
fn serve(own: &mpsc::Sender<Assignment>, assignments: mpsc::Receiver<Assignment>) {
    IS_POOL_THREAD.set(true);
    let tid = gettid();
    let usual = getpriority_process(Some(getpid())).unwrap_or(0);
    for Assignment { id, group, priority, work } in assignments {
        lock().running().filter(|it| it.id == id).for_each(|it| it.tid = Some(tid.as_raw_pid()));
        let _ =
            setpriority_process(Some(tid), if matches!(priority, Priority::Urgent) { -10 } else { usual });
        // The work parses what a traced process controls. A panic costs that one result, as a stall would.
        let has_panicked = catch_unwind(AssertUnwindSafe(work)).is_err();
        memory::trim_own_arena();

        let mut scheduler = lock();
        let finished = scheduler
            .lanes
            .get_mut(&group)
            .and_then(|lane| lane.running.extract_if(.., |it| it.id == id).next());
        let stays = scheduler.idle.len() < MAX_IDLE;
        scheduler.idle.extend(stays.then(|| own.clone()));
        dispatch(scheduler, group);
        if let Some(on_stall) = finished.and_then(|it| it.on_stall).filter(|_| has_panicked) {
            on_stall();
        }
        if !stays {
            return;
        }
    }
}

/// The body of the thread that watches the others.
fn watch_all() {
    loop {
        drop(HAS_WORK.wait_while(lock(), |scheduler| scheduler.lanes.is_empty()));
        thread::sleep(watch::INTERVAL);
        let busy = Vec::from_iter(
            lock().running().filter(|it| !it.has_stalled).filter_map(|it| Some((it.id, it.tid?))),
        );
        let sleeps: HashMap<_, _> = busy.into_iter().map(|(id, tid)| (id, watch::sleeps_of(tid))).collect();

        let mut scheduler = lock();
        let mut given_up = Vec::new();
        let had_stalls = scheduler.running().any(|task| task.has_stalled);
        for task in scheduler.running() {
            let Some(&sleeps) = sleeps.get(&task.id) else { continue };
            task.progress.observe(sleeps);
            task.has_stalled = task.progress.has_stalled();
            given_up.extend(task.on_stall.take_if(|_| task.has_stalled));
        }
        let groups = Vec::from_iter(scheduler.lanes.keys().copied());
        drop(scheduler);
        if !had_stalls && !given_up.is_empty() {
            tracing::warn!(
                "a traced process's file system does not answer. Its files' frames have no names until it does"
            );
        }
        given_up.into_iter().for_each(|on_stall| on_stall());
        groups.into_iter().for_each(|group| dispatch(lock(), group));
    }
}
