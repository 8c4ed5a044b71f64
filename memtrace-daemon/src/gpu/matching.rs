//! Telling which of the machine's GPUs a process means by `cuda:N`.
//!
//! `CUDA_VISIBLE_DEVICES` can't settle that. A launcher such as Ray sets it once the process runs, where `/proc` doesn't
//! show it, and CUDA need not count in NVML's order. So this goes by UUIDs.

use memtrace_core::domain::Uuid;
use memtrace_proto::{Gpu, Process, process::State};

use super::nvml::PhysicalGpu;

/// As NVML writes it.
pub fn uuid_text(uuid: &Uuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// Gives each process's GPUs their indexes and the driver's figures, and adds those that only the driver knows of.
pub fn add_driver_figures(processes: &mut [Process], physical: &[PhysicalGpu]) {
    for process in processes {
        // The pid of one that has ended may be another's by now.
        let pid = (process.state() == State::Running).then_some(process.pid);
        let held_on = |gpu: &PhysicalGpu| {
            let own = gpu.users.iter().filter(|(user, _)| Some(*user) == pid);
            own.map(|&(_, bytes)| bytes).reduce(u64::saturating_add)
        };
        let used = Vec::from_iter(physical.iter().filter(|gpu| held_on(gpu).is_some()));
        // If we and the driver each know of one GPU, it is the same. A slice of MIG has a UUID that NVML doesn't list.
        let mut numbered = Vec::from_iter(process.gpus.iter_mut().filter(|it| it.device.is_some()));
        if let ([ours], [theirs]) = (&mut numbered[..], &used[..])
            && physical.iter().all(|gpu| ours.uuid.as_ref() != Some(&gpu.uuid))
        {
            ours.uuid.get_or_insert_with(|| theirs.uuid.clone());
            ours.index = Some(theirs.index);
        }
        for gpu in physical {
            let index = Some(gpu.index);
            let driver_bytes = held_on(gpu);
            match process.gpus.iter_mut().find(|it| it.index == index || it.uuid.as_ref() == Some(&gpu.uuid))
            {
                Some(ours) => {
                    ours.index = index;
                    ours.driver_bytes = driver_bytes;
                }
                None if driver_bytes.is_some() => process.gpus.push(Gpu {
                    index,
                    uuid: Some(gpu.uuid.clone()),
                    driver_bytes,
                    ..Gpu::default()
                }),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Row = (Option<String>, Option<u32>, Option<u64>);

    /// Process 7 has these devices, with these UUIDs, and the driver sees it on the GPUs in `used`.
    fn matched(state: State, uuids: &[Option<&str>], used: &[u32]) -> Vec<Row> {
        let gpu = |(number, uuid): (usize, &Option<&str>)| Gpu {
            device: Some(format!("cuda:{number}")),
            uuid: uuid.map(Into::into),
            ..Gpu::default()
        };
        let gpus = uuids.iter().enumerate().map(gpu).collect();
        let mut processes = [Process { pid: 7, state: state.into(), gpus, ..Process::default() }];
        let physical = [0, 1, 2].map(|index| PhysicalGpu {
            index,
            uuid: format!("GPU-{index}"),
            users: vec![(if used.contains(&index) { 7 } else { 8 }, u64::from(index) + 100)],
        });
        add_driver_figures(&mut processes, &physical);
        processes[0].gpus.iter().map(|it| (it.device.clone(), it.index, it.driver_bytes)).collect()
    }

    fn cuda(number: u32) -> Option<String> {
        Some(format!("cuda:{number}"))
    }

    #[test]
    fn devices_go_by_their_uuids_and_one_that_has_ended_gets_no_figure() {
        let uuids = [Some("GPU-2"), Some("GPU-0")];
        let running = [(cuda(0), Some(2), Some(102)), (cuda(1), Some(0), Some(100))];
        assert_eq!(matched(State::Running, &uuids, &[0, 2]), running);
        assert_eq!(
            matched(State::Exited, &uuids, &[0, 2]),
            [(cuda(0), Some(2), None), (cuda(1), Some(0), None)]
        );
    }

    #[test]
    fn with_no_uuid_only_one_device_on_one_gpu_is_certain() {
        assert_eq!(matched(State::Running, &[None], &[1]), [(cuda(0), Some(1), Some(101))]);
        assert_eq!(matched(State::Running, &[Some("GPU-slice")], &[1]), [(cuda(0), Some(1), Some(101))]);
        let apart = [(cuda(0), None, None), (None, Some(0), Some(100)), (None, Some(1), Some(101))];
        assert_eq!(matched(State::Running, &[None], &[0, 1]), apart);
        assert_eq!(matched(State::Running, &[], &[2]), [(None, Some(2), Some(102))]);
    }

    #[test]
    fn a_uuid_is_written_as_nvidia_smi_writes_it() {
        let uuid = std::array::from_fn(|index| 0x11 * index as u8);
        assert_eq!(uuid_text(&uuid), "GPU-00112233-4455-6677-8899-aabbccddeeff");
    }
}
