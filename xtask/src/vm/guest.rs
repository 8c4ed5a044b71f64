//! Booting a kernel under QEMU to run one command.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, bail, ensure};

use super::{debian, relay::Relay, share::Share};
use crate::{
    arch::Arch,
    shell::{Run, say, target_dir, workspace},
    tools,
};

const MEMORY: &str = "4G";

/// The exit status of timeout(1) when it has had to stop its command.
const TIMED_OUT: i32 = 124;

/// The kernel modules for virtiofs and the tests' mounts, in load order. Where one is missing, it is built in.
const MODULES: &[&str] = &[
    "drivers/virtio/virtio_ring",
    "drivers/virtio/virtio",
    "drivers/virtio/virtio_pci_modern_dev",
    "drivers/virtio/virtio_pci_legacy_dev",
    "drivers/virtio/virtio_pci",
    "fs/fuse/fuse",
    "fs/fuse/virtiofs",
    "drivers/block/loop",
    "fs/overlayfs/overlay",
    "fs/squashfs/squashfs",
];

const KERNEL_OPTIONS: &str =
    "loglevel=4 panic=-1 oops=panic mitigations=off init_on_alloc=0 transparent_hugepage=madvise";

#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub arch: Arch,
    /// The kernel's major and minor version, such as `6.1`.
    pub series: &'a str,
    pub cpus: u32,
    /// The value of the kernel's option `preempt`.
    pub preempt: &'a str,
    /// After this long the guest is taken to have hung.
    pub timeout: Duration,
    /// Goes before each line of the guest's output.
    pub label: Option<&'a str>,
}

/// Quotes `word` for a shell.
fn quote(word: impl AsRef<OsStr>) -> anyhow::Result<String> {
    let word = word.as_ref();
    let text = word.to_str().with_context(|| format!("{} is not UTF-8", word.display()))?;
    Ok(format!("'{}'", text.replace('\'', r"'\''")))
}

fn quote_all(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> anyhow::Result<String> {
    Ok(words.into_iter().map(quote).collect::<anyhow::Result<Vec<_>>>()?.join(" "))
}

/// The script that runs `command`, leaves its output and status in `exchange`, and stops the guest.
fn script(command: &Command, folder: &Path, exchange: &Path) -> anyhow::Result<String> {
    let inherited = ["PATH", "HOME", "CI", "RUST_BACKTRACE"].map(|name| (name.into(), env::var_os(name)));
    let own = command.get_envs().map(|(name, value)| (name.to_owned(), value.map(OsStr::to_owned)));
    let variables = inherited.into_iter().chain(own).filter_map(|(mut name, value): (OsString, _)| {
        name.extend([OsStr::new("="), &value?]);
        Some(name)
    });
    let variables = quote_all(variables)?;
    let folder = quote(folder)?;
    let exchange = quote(exchange)?;
    let words = quote_all([command.get_program()].into_iter().chain(command.get_args()))?;
    Ok(format!(
        "(cd {folder} && exec env -i MEMTRACE_TEST_GUEST=1 {variables} {words}) \
         </dev/null >>{exchange}/stdout 2>>{exchange}/stderr\n\
         echo $? >{exchange}/status\n\
         exec /run/busybox reboot -f\n"
    ))
}

/// Packs busybox, the kernel modules and init.sh, which reads `settings`. Returns the path of the archive.
fn initramfs(
    scratch: &Path,
    emulator: &Path,
    busybox: &Path,
    modules: &Path,
    settings: &str,
) -> anyhow::Result<PathBuf> {
    let root = scratch.join("initramfs");
    let archive = scratch.join("initramfs.cpio");
    fs::create_dir_all(root.join("modules"))?;
    for (order, name) in MODULES.iter().enumerate() {
        for extension in ["ko", "ko.xz"] {
            let module = modules.join(name).with_extension(extension);
            if module.exists() {
                fs::copy(module, root.join(format!("modules/{order}.{extension}")))?;
            }
        }
    }
    fs::copy(busybox, root.join("busybox"))?;
    fs::write(root.join("settings"), settings)?;
    fs::write(root.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;
    let pack = r#""$0" find . | "$0" cpio -o -H newc -R 0:0 > ../initramfs.cpio"#;
    Command::new("sh").current_dir(root).args(["-c", pack]).arg(emulator.join("bin/busybox")).read()?;
    Ok(archive)
}

impl Guest<'_> {
    /// Runs `command` as root, passes on its output, and returns its exit status.
    pub fn run(self, command: &Command) -> anyhow::Result<u8> {
        let emulator = debian::emulator()?;
        let kernel = debian::kernel(self.series, self.arch)?;
        let system = debian::system(self.arch)?;
        let cpus = if self.cpus == 1 { "1 CPU".into() } else { format!("{} CPUs", self.cpus) };
        say(&format!("booting Linux {} on {cpus}, with preempt={}", kernel.release, self.preempt));

        // Cargo gives this folder to tests, which keep the programs that they have built in it.
        let writable = self.arch.target_dir().join("tmp");
        fs::create_dir_all(&writable)?;
        let scratch = tempfile::tempdir()?;
        let exchange = tempfile::tempdir_in(&writable)?;
        let scratch = scratch.path();
        let exchange = exchange.path();
        let folder = command.get_current_dir().map_or_else(env::current_dir, |it| Ok(it.into()))?;
        let folders = [workspace().into(), target_dir(), tools::folder(), folder.clone()];

        fs::write(exchange.join("script"), script(command, &folder, exchange)?)?;
        let settings = format!(
            "script={}\nsystem={}\nset -- {}\n",
            quote(exchange.join("script"))?,
            quote(system.clone().unwrap_or_default())?,
            quote_all(&folders)?
        );
        let busybox = system.as_ref().unwrap_or(&emulator).join("bin/busybox");
        let initramfs = initramfs(scratch, &emulator, &busybox, &kernel.modules, &settings)?;
        let relay = |name| Relay::create(&exchange.join(name), self.label);
        let mut stdout = relay("stdout")?;
        let mut stderr = relay("stderr")?;

        let share = Share::start(&emulator, scratch, &folders, &writable)?;
        let console = target_dir().join(format!("guest-{}-{}-console.log", self.series, self.arch.name()));
        let mut qemu = self.qemu(&emulator, &share.socket);
        qemu.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(initramfs);
        let mut qemu = qemu.stdin(Stdio::null()).stdout(File::create(&console)?).spawn()?;
        let ended = loop {
            let ended = qemu.try_wait()?;
            // Errors are ignored: returning because our own output is closed would leave QEMU running.
            let _ = stdout.forward(io::stdout().lock());
            let _ = stderr.forward(io::stderr().lock());
            match ended {
                Some(ended) => break ended,
                None => thread::sleep(Duration::from_millis(100)),
            }
        };
        let _ = stdout.finish(io::stdout().lock());
        let _ = stderr.finish(io::stderr().lock());
        ensure!(ended.code() != Some(TIMED_OUT), "the guest was still running after {:?}", self.timeout);
        ensure!(ended.success(), "QEMU failed");
        match fs::read_to_string(exchange.join("status")) {
            Ok(status) => Ok(status.trim().parse()?),
            Err(_) => bail!(
                "the guest stopped before its command had ended. Its console said:\n{}",
                String::from_utf8_lossy(&fs::read(console)?)
            ),
        }
    }

    /// Emulated in software and with no network, so that it needs no privilege and behaves the same everywhere.
    fn qemu(self, emulator: &Path, socket: &Path) -> Command {
        let (machine, cpu, console) = match self.arch {
            // Return addresses are signed, with a quicker cipher than real processors have. Vector registers slow each switch.
            Arch::Aarch64 => ("virt", "max,pauth-impdef=on,lpa2=off,sve=off,sme=off", "ttyAMA0"),
            // Emulating five levels of page tables is slow, and so is copying memory a byte at a time.
            Arch::X86_64 => ("q35", "max,la57=off,erms=off,fsrm=off", "ttyS0"),
        };
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", &self.timeout.as_secs().to_string()])
            .arg(emulator.join(format!("usr/bin/qemu-system-{}", self.arch.name())))
            .env("QEMU_MODULE_DIR", emulator.join(format!("usr/lib/{}-linux-gnu/qemu", Arch::HOST.name())))
            .arg("-L")
            .arg(emulator.join("usr/share/qemu"))
            .arg("-L")
            .arg(emulator.join("usr/share/seabios"))
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-nic", "none", "-display", "none"])
            // With a thread for each CPU, one can run stale code while the kernel patches itself, and crash it.
            .args(["-accel", "tcg,thread=single"])
            .args(["-cpu", cpu, "-smp", &self.cpus.to_string(), "-m", MEMORY])
            .args(["-object", &format!("memory-backend-memfd,id=memory,size={MEMORY},share=on")])
            .args(["-machine", &format!("{machine},memory-backend=memory"), "-serial", "stdio"])
            .args(["-append", &format!("console={console} {KERNEL_OPTIONS} preempt={}", self.preempt)])
            .args(["-chardev", &format!("socket,id=files,path={}", socket.display())])
            .args(["-device", "vhost-user-fs-pci,chardev=files,tag=host"]);
        qemu
    }
}
