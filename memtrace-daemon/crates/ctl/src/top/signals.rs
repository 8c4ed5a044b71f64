//! Holding back the signals that would end the process with its terminal still in raw mode.

pub use self::system::HeldSignals;

#[cfg(unix)]
mod system {
    use std::thread::{self, JoinHandle};

    use nix::sys::signal::{SigSet, Signal, raise};

    fn ending() -> SigSet {
        SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT])
    }

    /// The thread that waits for one.
    pub struct HeldSignals(JoinHandle<nix::Result<Signal>>);

    impl HeldSignals {
        /// Blocks them, in the threads that start from here on too.
        pub fn hold() -> anyhow::Result<Self> {
            ending().thread_block()?;
            Ok(Self(thread::spawn(|| ending().wait())))
        }

        pub fn has_come(&self) -> bool {
            self.0.is_finished()
        }

        /// Raises the one that has come, if any.
        pub fn release(self) -> anyhow::Result<()> {
            if self.has_come()
                && let Ok(signal) = self.0.join()
            {
                ending().thread_unblock()?;
                raise(signal?)?;
            }
            Ok(())
        }
    }
}

/// A console in raw mode gives Ctrl-C as a key, and sends nothing else that could be held.
#[cfg(not(unix))]
mod system {
    pub struct HeldSignals;

    impl HeldSignals {
        pub fn hold() -> anyhow::Result<Self> {
            Ok(Self)
        }

        pub fn has_come(&self) -> bool {
            false
        }

        pub fn release(self) -> anyhow::Result<()> {
            Ok(())
        }
    }
}
