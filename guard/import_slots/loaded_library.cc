#include "guard/import_slots/loaded_library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>

namespace devguard {
namespace {

#ifdef __aarch64__
constexpr uint32_t kCallSlot = R_AARCH64_JUMP_SLOT;
constexpr uint32_t kAddressSlot = R_AARCH64_GLOB_DAT;
constexpr uint32_t kVariable = R_AARCH64_ABS64;
#else
constexpr uint32_t kCallSlot = R_X86_64_JUMP_SLOT;
constexpr uint32_t kAddressSlot = R_X86_64_GLOB_DAT;
constexpr uint32_t kVariable = R_X86_64_64;
#endif

template <typename Type>
Type* AtAddress(uintptr_t address) {
  return reinterpret_cast<Type*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <typename Type>
const Type* AtOffset(const void* start, size_t bytes) {
  return AtAddress<const Type>(reinterpret_cast<uintptr_t>(start) + bytes);
}

uint64_t DynamicValue(const Elf64_Dyn* entry, int64_t tag) {
  while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

// The loader lets a library without versions, such as a preloaded one, stand in for any version.
bool ServesAnyVersion(void* function) {
  Dl_info info;
  link_map* library = nullptr;
  return dladdr1(function, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP) != 0 &&
         DynamicValue(library->l_ld, DT_VERDEF) == 0;
}

template <typename Record>
Record ReadAt(std::ifstream& file, uint64_t offset) {
  Record record{};
  file.seekg(static_cast<std::streamoff>(offset));
  file.read(reinterpret_cast<char*>(&record), sizeof record);
  return record;
}

bool SectionHas(std::ifstream& file, const Elf64_Shdr& section, absl::string_view text) {
  constexpr uint64_t kChunkBytes = 1 << 16;
  std::string chunk;
  for (uint64_t done = 0; done < section.sh_size && file; done += kChunkBytes) {
    // Chunks overlap, so that the text may lie across the end of one.
    chunk.resize(std::min(kChunkBytes + text.size(), section.sh_size - done));
    file.seekg(static_cast<std::streamoff>(section.sh_offset + done));
    file.read(chunk.data(), std::ssize(chunk));
    if (memmem(chunk.data(), chunk.size(), text.data(), text.size()) != nullptr) return true;
  }
  return false;
}

}  // namespace

LoadCounts LoadCounts::Now() {
  LoadCounts counts;
  dl_iterate_phdr(
      [](dl_phdr_info* first, size_t /*size*/, void* result) {
        *static_cast<LoadCounts*>(result) = {first->dlpi_adds, first->dlpi_subs};
        return 1;
      },
      &counts);
  return counts;
}

std::vector<LoadedLibrary> LoadedLibrary::All() {
  std::vector<LoadedLibrary> libraries;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* result) {
        LoadedLibrary& library = static_cast<std::vector<LoadedLibrary>*>(result)->emplace_back();
        library.path_ = info->dlpi_name;
        library.base_ = info->dlpi_addr;
        library.segments_ = {info->dlpi_phdr, info->dlpi_phnum};
        return 0;
      },
      &libraries);
  return libraries;
}

// A library is listed before its slots are filled in. dlopen waits for the thread that loads it.
bool LoadedLibrary::Pin() {
  void* handle = dlopen(path_.empty() ? nullptr : path_.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  handle_.reset(handle, dlclose);
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0 || map->l_addr != base_) return false;
  dynamic_ = map->l_ld;
  return dynamic_ != nullptr;
}

uint64_t LoadedLibrary::Value(int64_t tag) const { return DynamicValue(dynamic_, tag); }

// The loader turns only some of these offsets into addresses.
template <typename Entry>
const Entry* LoadedLibrary::Table(int64_t tag) const {
  const uint64_t value = Value(tag);
  return value == 0 ? nullptr : AtAddress<const Entry>(value < base_ ? base_ + value : value);
}

void LoadedLibrary::ForEachImport(absl::FunctionRef<void(const Import&)> visit) const {
  const auto* symbols = Table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = Table<char>(DT_STRTAB);
  // Code that is built with -fno-plt has no call slots, and calls through the address slots.
  const bool has_call_slots = Value(DT_PLTRELSZ) > 0;
  const auto visit_from = [&](size_t first, int64_t table_tag, int64_t size_tag) {
    const auto* relocations = Table<Elf64_Rela>(table_tag);
    const size_t count = relocations == nullptr ? 0 : Value(size_tag) / sizeof(Elf64_Rela);
    for (size_t i = first; i < count; ++i) {
      const uint32_t type = ELF64_R_TYPE(relocations[i].r_info);
      const size_t symbol = ELF64_R_SYM(relocations[i].r_info);
      if (type != kCallSlot && type != kAddressSlot && type != kVariable) continue;
      if (symbols[symbol].st_shndx != SHN_UNDEF) continue;
      visit(
          {.name = names + symbols[symbol].st_name,
           .slot = type == kVariable ? nullptr : AtAddress<void*>(base_ + relocations[i].r_offset),
           .symbol = symbol,
           .is_address = type == kVariable || (type == kAddressSlot && has_call_slots)});
    }
  };
  visit_from(0, DT_JMPREL, DT_PLTRELSZ);
  visit_from(Value(DT_RELACOUNT), DT_RELA, DT_RELASZ);  // The first ones name no symbol.
}

bool LoadedLibrary::Contains(const void* address) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - base_;
  return std::ranges::any_of(segments_, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz;
  });
}

const char* LoadedLibrary::VersionOf(const Import& import) const {
  constexpr Elf64_Half kIndexBits = 0x7FFF;
  const auto* indices = Table<Elf64_Half>(DT_VERSYM);
  const auto* file = Table<Elf64_Verneed>(DT_VERNEED);
  for (uint64_t files = Value(DT_VERNEEDNUM); indices != nullptr && files > 0; --files) {
    const auto* version = AtOffset<Elf64_Vernaux>(file, file->vn_aux);
    for (int versions = file->vn_cnt; versions > 0; --versions) {
      if (version->vna_other == (indices[import.symbol] & kIndexBits))
        return Table<char>(DT_STRTAB) + version->vna_name;
      version = AtOffset<Elf64_Vernaux>(version, version->vna_next);
    }
    file = AtOffset<Elf64_Verneed>(file, file->vn_next);
  }
  return nullptr;
}

// Until its first call, a slot points back into the library, at code that would overwrite the slot.
// So this searches as the loader would: the global scope first, then the library's dependencies.
void* LoadedLibrary::TargetOf(const Import& import) const {
  void* bound = std::atomic_ref(*import.slot).load();
  if (!Contains(bound)) return bound;
  const char* version = VersionOf(import);
  for (void* scope : {static_cast<void*>(RTLD_DEFAULT), handle_.get()}) {
    void* first = dlsym(scope, import.name);
    if (first == nullptr) continue;
    if (ServesAnyVersion(first)) return first;
    // RTLD_DEEPBIND turns the order around, and nothing tells whether it was used.
    const void* own = dlsym(handle_.get(), import.name);
    const bool fits = version == nullptr || dlvsym(scope, import.name, version) == first;
    return fits && (own == nullptr || own == first) ? first : nullptr;
  }
  return nullptr;
}

bool LoadedLibrary::Redirect(const Import& import, void* function) const {
  const auto page_bytes = static_cast<uintptr_t>(getpagesize());
  const auto page_of = [&](uintptr_t address) { return address & ~(page_bytes - 1); };
  const uintptr_t page = page_of(reinterpret_cast<uintptr_t>(import.slot));
  const bool read_only = std::ranges::any_of(segments_, [&](const Elf64_Phdr& segment) {
    const uintptr_t begin = base_ + segment.p_vaddr;
    return segment.p_type == PT_GNU_RELRO && page >= page_of(begin) &&
           page < page_of(begin + segment.p_memsz);
  });
  if (read_only && mprotect(AtAddress<void>(page), page_bytes, PROT_READ | PROT_WRITE) != 0)
    return false;
  std::atomic_ref(*import.slot).store(function);
  if (read_only) mprotect(AtAddress<void>(page), page_bytes, PROT_READ);
  return true;
}

bool LoadedLibrary::MappingHas(absl::string_view text) const {
  return std::ranges::any_of(segments_, [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R &&
           memmem(AtAddress<void>(base_ + segment.p_vaddr), segment.p_filesz, text.data(),
                  text.size()) != nullptr;
  });
}

// The file comes first, since the pages of the mapping would stay resident. But it may have been
// deleted, or have a relative path that no longer leads to it.
bool LoadedLibrary::HasConstant(absl::string_view text) const {
  std::ifstream file(path_.empty() ? "/proc/self/exe" : path_, std::ios::binary);
  const auto header = ReadAt<Elf64_Ehdr>(file, 0);
  const auto section_at = [&](size_t index) {
    return ReadAt<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  using Name = std::array<char, sizeof ".rodata">;
  const uint64_t names = section_at(header.e_shstrndx).sh_offset;
  for (size_t index = 0; index < header.e_shnum && file; ++index) {
    const Elf64_Shdr section = section_at(index);
    if (ReadAt<Name>(file, names + section.sh_name) == Name{".rodata"})
      return SectionHas(file, section, text);
  }
  return !file && MappingHas(text);
}

}  // namespace devguard
