#include "guard/standalone/native_site.h"

#include <c10/util/Exception.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "guard/abi/locks.h"

extern "C" _Unwind_Reason_Code __gxx_personality_v0(  // NOLINT(bugprone-reserved-identifier)
    int version, _Unwind_Action actions, _Unwind_Exception_Class kind, _Unwind_Exception* exception,
    _Unwind_Context* context);

namespace devguard {
namespace {

constexpr size_t kMaxFrames = 32;
constexpr const char* kFrameworkLibraries[] = {"/libtorch", "/libc10", "/libdevguard"};
constexpr const char* kFrameworkHeaders[] = {"/include/ATen/", "/include/c10/", "/include/torch/",
                                             "/include/c++/"};

bool ContainsAny(absl::string_view text, absl::Span<const char* const> marks) {
  return std::any_of(marks.begin(), marks.end(),
                     [&](const char* mark) { return absl::StrContains(text, mark); });
}

struct NativeFrame {
  std::string binary;
  uintptr_t offset;
  bool catches;

  // NOLINTNEXTLINE(modernize-use-nullptr)
  friend auto operator<=>(const NativeFrame&, const NativeFrame&) = default;
};

// Asks the C++ runtime what it would do in the search phase of a throw, which changes nothing.
class CatchProbe {
 public:
  CatchProbe() : object_(abi::__cxa_allocate_exception(sizeof(c10::Error))) {
    abi::__cxa_init_primary_exception(object_, const_cast<std::type_info*>(&typeid(c10::Error)),
                                      nullptr);
    new (object_) c10::Error("");
  }
  CatchProbe(const CatchProbe&) = delete;
  CatchProbe& operator=(const CatchProbe&) = delete;
  ~CatchProbe() {
    std::destroy_at(static_cast<c10::Error*>(object_));
    abi::__cxa_free_exception(object_);
  }

  bool Catches(_Unwind_Context* frame) const {
    _Unwind_Exception* header = static_cast<_Unwind_Exception*>(object_) - 1;
    return __gxx_personality_v0(1, _UA_SEARCH_PHASE, header->exception_class, header, frame) ==
           _URC_HANDLER_FOUND;
  }

 private:
  void* object_;
};

// Outside libtorch, innermost first.
std::vector<NativeFrame> ProgramFrames() {
  struct Walk {
    CatchProbe probe;
    std::vector<NativeFrame> frames;
  } walk;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* state) {
        auto& [probe, frames] = *static_cast<Walk*>(state);
        const uintptr_t address = _Unwind_GetIP(context) - 1;  // Inside the call instruction.
        Dl_info info;
        link_map* binary = nullptr;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        if (dladdr1(reinterpret_cast<void*>(address), &info, reinterpret_cast<void**>(&binary),
                    RTLD_DL_LINKMAP) != 0 &&
            !ContainsAny(binary->l_name, kFrameworkLibraries)) {
          frames.push_back({binary->l_name, address - binary->l_addr, probe.Catches(context)});
        }
        return frames.size() < kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
  return std::move(walk.frames);
}

std::string PathOf(const NativeFrame& frame) {
  std::error_code ignored;
  return frame.binary.empty() ? std::filesystem::read_symlink("/proc/self/exe", ignored).string()
                              : frame.binary;
}

// The frame's source positions, from the innermost inlined function out.
std::vector<Site> Symbolize(const NativeFrame& frame) {
  const std::string command =
      absl::StrFormat("addr2line -Cfi -e '%s' %#x 2>/dev/null",
                      absl::StrReplaceAll(PathOf(frame), {{"'", "'\\''"}}), frame.offset);
  std::string output;
  if (std::FILE* pipe = popen(command.c_str(), "re")) {
    for (char block[4096]; std::fgets(block, sizeof(block), pipe) != nullptr;) output += block;
    pclose(pipe);
  }
  const std::vector<std::string> lines = absl::StrSplit(output, '\n', absl::SkipEmpty());
  std::vector<Site> sites;
  for (size_t i = 0; i + 1 < lines.size(); i += 2) {
    const std::string place = lines[i + 1].substr(0, lines[i + 1].find(" (discriminator"));
    const size_t colon = place.rfind(':');
    if (int line = 0; absl::SimpleAtoi(place.substr(colon + 1), &line) && line > 0) {
      sites.push_back({place.substr(0, colon), line, lines[i]});
    }
  }
  return sites;
}

NativeSite Resolve(const std::vector<NativeFrame>& frames) {
  bool handled = false;
  for (const NativeFrame& frame : frames) {
    handled |= frame.catches;
    for (const Site& site : Symbolize(frame)) {
      if (!ContainsAny(site.file, kFrameworkHeaders)) return {site, handled};
    }
  }
  // Without lines, any frame may be the site, so a catch in any of them counts.
  if (frames.empty()) return {{"<unknown>", 0, ""}};
  return {{PathOf(frames.front()), 0, absl::StrFormat("%#x", frames.front().offset)}, handled};
}

}  // namespace

NativeSite FindNativeSite() {
  static auto* const mutex = new Mutex;
  static auto* const known = new std::map<std::vector<NativeFrame>, NativeSite>;
  const std::vector<NativeFrame> frames = ProgramFrames();
  {
    const std::lock_guard lock(*mutex);
    if (const auto found = known->find(frames); found != known->end()) return found->second;
  }
  NativeSite site = Resolve(frames);  // It may fork, to run addr2line.
  const std::lock_guard lock(*mutex);
  return (*known)[frames] = std::move(site);
}

}  // namespace devguard
