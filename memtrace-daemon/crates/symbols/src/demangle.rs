//! Turning the names of C++ and Rust symbols into those that people wrote.

/// `None` unless it is a mangled name. Left to itself, cpp_demangle takes a C function called `f` for `float`.
pub fn try_demangle(name: &str) -> Option<String> {
    if let Ok(rust) = rustc_demangle::try_demangle(name)
        && name.starts_with('_')
    {
        return Some(format!("{rust:#}"));
    }
    name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()?.demangle().ok())?
}

/// A name that is not mangled stays as it is.
pub fn demangle(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    try_demangle(&name).unwrap_or_else(|| name.into())
}

/// The demangled name of the function of which a symbol such as `_Z4fillv.cold` is a part or a clone.
pub fn demangle_original(name: &[u8]) -> Option<String> {
    let whole = try_demangle(str::from_utf8(name).ok()?)?;
    Some(whole.split(" [clone ").next()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn demangles_only_what_is_mangled() {
        let names = [
            "f",
            "Si",
            "_Znwm",
            "_ZN4core3ptr13drop_in_place17h0123456789abcdefE",
            "_RNvC4shop4fill",
            "_Zap",
        ];
        let expected =
            ["f", "Si", "operator new(unsigned long)", "core::ptr::drop_in_place", "shop::fill", "_Zap"];
        assert_eq!(names.map(|name| demangle(name.as_bytes())), expected);
    }

    #[test]
    fn a_clone_has_the_name_of_its_original() {
        assert_eq!(demangle_original(b"_ZL4filli.constprop.0.cold").as_deref(), Some("fill(int)"));
        assert_eq!(demangle_original(b"fill.cold"), None);
    }
}
