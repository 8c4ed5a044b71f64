//! The tools that check the HTML report.

pub fn install() -> anyhow::Result<()> {
    Ok(())
}

pub fn lint() -> anyhow::Result<()> {
    Ok(())
}
