//! Whether a server's certificate is for the host that we asked for.

use std::net::IpAddr;

use openssl::nid::Nid;
use openssl::x509::X509Ref;

/// libpq's rule: the common name counts unless there are alternative names of the host's kind.
pub fn is_issued_to(certificate: &X509Ref, host: &str) -> bool {
    let address = host.parse::<IpAddr>().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let mut has_names_of_its_kind = false;
    for name in certificate.subject_alt_names().into_iter().flatten() {
        if name.dnsname().is_some_and(|pattern| covers(pattern, host))
            || address
                .as_deref()
                .is_some_and(|address| name.ipaddress() == Some(address))
        {
            return true;
        }
        has_names_of_its_kind |= if address.is_some() {
            name.ipaddress().is_some()
        } else {
            name.dnsname().is_some()
        };
    }
    let common_name = certificate
        .subject_name()
        .entries_by_nid(Nid::COMMONNAME)
        .next();
    let common_name = common_name.and_then(|entry| str::from_utf8(entry.data().as_slice()).ok());
    !has_names_of_its_kind && common_name.is_some_and(|pattern| covers(pattern, host))
}

/// A leading `*` stands for exactly one label.
fn covers(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_wildcard_is_one_label() {
        assert!(covers("*.example.org", "DB.Example.org"));
        for host in [
            "example.org",
            "a.db.example.org",
            ".example.org",
            "db.example.org.evil",
        ] {
            assert!(!covers("*.example.org", host), "{host}");
        }
    }
}
