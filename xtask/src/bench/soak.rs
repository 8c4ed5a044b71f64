//! Whether the daemon levels off.

pub fn run(_: &super::Bench) -> anyhow::Result<()> {
    anyhow::bail!("the soak is not written yet")
}
