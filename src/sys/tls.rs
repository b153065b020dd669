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

/// Keeps the built-in OpenSSL from reading a configuration file that `OPENSSL_CONF` does not name.
/// The system's OpenSSL reads its own, which is the system's policy. Call it before any other use.
pub fn start_tls() {
    const NO_LOAD_CONFIG: u64 = 0x80;
    let is_built_in =
        cfg!(feature = "vendored-openssl") && option_env!("OPENSSL_NO_VENDOR").is_none();
    if is_built_in && std::env::var_os("OPENSSL_CONF").is_none() {
        // SAFETY: the settings are optional, and the call may be repeated from any thread.
        unsafe { openssl_sys::OPENSSL_init_ssl(NO_LOAD_CONFIG, std::ptr::null()) };
    }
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
