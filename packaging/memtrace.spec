# `cargo xtask dist` defines `release_version` and `staged`, a folder with the files of the tarball.
Name:           memtrace
Version:        %{release_version}
Release:        1
Summary:        Shows which code, in which process, holds memory
License:        MIT OR Apache-2.0

# The programs are stripped, and the manuals compressed, already.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

%description
memtraced follows processes with eBPF, with no change to them, and saves a
snapshot when one runs out of memory. memtracectl reports on it.

%install
mkdir -p %{buildroot}/usr
cp -R %{staged}/. %{buildroot}/usr
install -D %{staged}/share/doc/memtrace/packaging/memtraced.toml %{buildroot}/etc/memtrace/memtraced.toml

%files
%attr(755, root, root) /usr/bin/*
%defattr(644, root, root, 755)
/usr/lib/systemd/system/memtraced.service
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/memtrace
%dir /etc/memtrace
%config(noreplace) /etc/memtrace/memtraced.toml

# Debian's rpm has none of systemd's macros. As they do, these leave a new service off unless a preset enables it.
%post
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset memtraced.service >/dev/null 2>&1 || :
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable --now memtraced.service >/dev/null 2>&1 || :
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ "$1" -eq 0 ] || systemctl try-restart memtraced.service || :
fi
