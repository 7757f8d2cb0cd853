#include "guard/overlay/raw_calls.h"

#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <span>
#include <string_view>

#include "guard/overlay/libc.h"

namespace devguard::overlay {
namespace {

// Each Rust library has this in the file names of its panic messages.
constexpr std::string_view kRustMark = "/rustc/";

// A system call, and the function that takes the same arguments.
struct RawCall {
  uint32_t number;
  const char* function;
};
constexpr RawCall kRawCalls[] = {
    {SYS_renameat, "renameat"}, {SYS_renameat2, "renameat2"}, {SYS_unlinkat, "unlinkat"},
    {SYS_linkat, "linkat"},     {SYS_symlinkat, "symlinkat"}, {SYS_mkdirat, "mkdirat"},
    {SYS_openat, "openat"},     {SYS_newfstatat, "fstatat"},  {SYS_statx, "statx"},
};
constexpr size_t kRawCallCount = std::size(kRawCalls);
using RawFunction = int (*)(long, long, long, long, long);
constinit std::atomic<RawFunction> raw_functions[kRawCallCount];

void MakeRawCall(int /*signal*/, siginfo_t* info, void* context) {
  const KeptErrno kept;
  const auto call = [&](auto... arguments) -> long {
    for (size_t i = 0; i < kRawCallCount; ++i) {
      if (static_cast<int>(kRawCalls[i].number) != info->si_syscall) continue;
      const int result = raw_functions[i].load()(static_cast<long>(arguments)...);
      return result < 0 ? -errno : result;
    }
    return -ENOSYS;
  };
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  greg_t* r = machine.gregs;
  r[REG_RAX] = call(r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8]);
#elif defined(__aarch64__)
  auto* r = machine.regs;
  r[0] = call(r[0], r[1], r[2], r[3], r[4]);
#else
#error "The registers of a system call are not known for this processor."
#endif
}

// The filter compares 32 bits at a time, so both ends must share their upper half.
void Trap(uint64_t first, uint64_t last) {
  constexpr uint32_t kLow = offsetof(seccomp_data, instruction_pointer), kHigh = kLow + 4;
  constexpr uint16_t kLoad = BPF_LD | BPF_W | BPF_ABS, kIf = BPF_JMP | BPF_K;
  constexpr uint8_t kCount = kRawCallCount;
  std::array<sock_filter, kCount + 9> filter = {{{kLoad, 0, 0, offsetof(seccomp_data, nr)}}};
  for (uint8_t i = 0; i < kCount; ++i)
    filter[1 + i] = {kIf | BPF_JEQ, static_cast<uint8_t>(kCount - i), 0, kRawCalls[i].number};
  const sock_filter rest[] = {
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
      {kLoad, 0, 0, kHigh},
      {kIf | BPF_JEQ, 0, 4, static_cast<uint32_t>(first >> 32)},
      {kLoad, 0, 0, kLow},
      {kIf | BPF_JGE, 0, 2, static_cast<uint32_t>(first)},
      {kIf | BPF_JGT, 1, 0, static_cast<uint32_t>(last)},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_TRAP},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
  };
  std::ranges::copy(rest, filter.begin() + 1 + kCount);
  const sock_fprog program = {filter.size(), filter.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  Kernel(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program);
}

void TrapSegment(uint64_t first, uint64_t last) {
  struct sigaction action {};
  action.sa_sigaction = &MakeRawCall;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGSYS, &action, nullptr) != 0) return;
  const uint64_t border = first | UINT32_MAX;
  Trap(first, std::min(last, border));
  if (last > border) Trap(border + 1, last);
}

// The starts of the segments that have been looked at. dl_iterate_phdr holds a lock for them.
constinit uintptr_t known_segments[64];

int VisitLibrary(dl_phdr_info* library, size_t /*size*/, void* code) {
  const std::span segments(library->dlpi_phdr, library->dlpi_phnum);
  const auto start_of = [&](const auto& segment) { return library->dlpi_addr + segment.p_vaddr; };
  const auto text = std::ranges::find_if(segments, [&](const auto& segment) {
    return segment.p_type == PT_LOAD &&
           reinterpret_cast<uintptr_t>(code) - start_of(segment) < segment.p_memsz;
  });
  if (text == segments.end()) return 0;
  // A filter outlives exec, after which a fixed address would hold the code of another program.
  if (library->dlpi_addr == 0 || std::ranges::count(known_segments, start_of(*text)) > 0) return 1;
  auto* place = std::ranges::find(known_segments, uintptr_t{0});
  if (place == std::end(known_segments)) return 1;
  const bool is_rust = std::ranges::any_of(segments, [&](const auto& segment) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const void* bytes = reinterpret_cast<const void*>(start_of(segment));
    return segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R &&
           memmem(bytes, segment.p_filesz, kRustMark.data(), kRustMark.size()) != nullptr;
  });
  if (is_rust) TrapSegment(start_of(*text), start_of(*text) + text->p_memsz);
  *place = start_of(*text);
  return 1;
}

}  // namespace

void CatchRawCallsFrom(const void* code) {
  const KeptErrno kept;
  for (size_t i = 0; i < kRawCallCount; ++i)
    raw_functions[i] = reinterpret_cast<RawFunction>(dlsym(RTLD_DEFAULT, kRawCalls[i].function));
  dl_iterate_phdr(&VisitLibrary, const_cast<void*>(code));
}

}  // namespace devguard::overlay
