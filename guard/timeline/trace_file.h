// A Chrome-format trace on disk. After every Flush it is complete JSON, so a killed run leaves a
// file that opens. Not thread-safe.
#ifndef DEVGUARD_GUARD_TIMELINE_TRACE_FILE_H_
#define DEVGUARD_GUARD_TIMELINE_TRACE_FILE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace devguard {

// `text` as a JSON string.
std::string JsonString(absl::string_view text);

class TraceFile {
 public:
  // A row in the trace viewer. Spans that overlap spill into further rows of the same name.
  struct Track {
    enum Kind : uint8_t { kThread, kStream, kIdle };
    Kind kind;
    int64_t number = 0;
    int device = 0;
  };

  // `name` and `arguments` are JSON: a string, and the members of an object.
  struct Event {
    Track track;
    const char* category;
    absl::string_view name;
    absl::string_view arguments;
    int64_t begin_ns;
    int64_t end_ns;     // An instant if it is not after the beginning.
    int64_t arrow = 0;  // The number of one that starts here. Negated, of one that ends here.
  };

  // Times are written relative to `start_ns`.
  TraceFile(std::string path, const std::string& process, int64_t start_ns);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  void Add(const Event& event);
  absl::Status Flush();

 private:
  struct Row {
    int id;
    int64_t end_ns;
  };

  int RowFor(const Event& event);
  void AddMetadata(const char* name, int row, const std::string& arguments);
  void Write();

  std::string path_;
  int file_;
  int error_ = 0;
  int pid_;
  int64_t start_ns_;
  int64_t written_ = 0;  // Up to the closing bracket.
  std::string pending_;
  absl::flat_hash_map<std::tuple<Track::Kind, int64_t, int>, std::vector<Row>> rows_;
  int row_count_ = 0;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TIMELINE_TRACE_FILE_H_
