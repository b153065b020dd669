# scripts/package builds the files, and defines pglock_version and staged.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _buildhost localhost
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: pglock
Version: %{pglock_version}
Release: 1
Summary: Run a command under a PostgreSQL advisory lock
License: MIT AND Apache-2.0 AND LGPL-2.1-or-later
AutoReqProv: no

%description
pglock is flock(1) for PostgreSQL. Two jobs never run at once under one key,
whichever hosts they are on. It needs no set-up in the database.

%install
mkdir -p %{buildroot}
cp -a %{staged} %{buildroot}/usr

%files
%defattr(-,root,root)
/usr/bin/pglock
/usr/share/man/man1/pglock.1.gz
/usr/share/bash-completion/completions/pglock
/usr/share/zsh/site-functions/_pglock
/usr/share/fish/vendor_completions.d/pglock.fish
/usr/share/doc/pglock
