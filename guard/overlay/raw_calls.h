// Rust's tempfile crate, and so safetensors, makes a file through libc and then renames it with a
// system call of its own. The kernel would not find that file. So a seccomp filter turns the file
// calls from such a library's code into a signal, whose handler makes them through the overlay.
#pragma once

namespace devguard::overlay {

// Does that for the library at this address, if it is written in Rust.
void CatchRawCallsFrom(const void* code);

}  // namespace devguard::overlay
