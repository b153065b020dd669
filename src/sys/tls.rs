//! The calls into OpenSSL that the `openssl` crate does not wrap.

use std::ffi::c_int;
use std::ptr::null_mut;

use foreign_types::ForeignTypeRef;
use openssl::nid::Nid;
use openssl::x509::X509Ref;

unsafe extern "C" {
    fn X509_get_signature_info(
        certificate: *mut openssl_sys::X509,
        digest: *mut c_int,
        key: *mut c_int,
        security_bits: *mut c_int,
        flags: *mut u32,
    ) -> c_int;
}

/// The hash in a certificate's signature. RSA-PSS names it only in the signature's parameters.
pub fn signature_digest(certificate: &X509Ref) -> Option<Nid> {
    let mut digest = 0;
    // SAFETY: the certificate is valid while borrowed, and the outputs that are null are optional.
    let found = unsafe {
        X509_get_signature_info(
            certificate.as_ptr(),
            &mut digest,
            null_mut(),
            null_mut(),
            null_mut(),
        )
    };
    (found == 1).then(|| Nid::from_raw(digest))
}
