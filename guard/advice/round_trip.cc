// round-trip: data is downloaded, and then uploaded again.
#include "guard/advice/advice_rule.h"
#include "guard/transfers/step_counter.h"

namespace devguard {
namespace {

// How an upload stands to a download in the source. A loop has the same pair on every step.
struct Pairing {
  ExpressionId download = kNowhere;
  ExpressionId upload = kNowhere;
  bool encloses = false;
  bool follows = false;
};

struct LatestDownload {
  ExpressionId expression = kNowhere;  // Nowhere once another copy has followed it.
  int64_t bytes = 0;
  uint32_t work = 0;  // The step counter's at the time, to tell whether an operator has run since.
  Pairing pairing;
  bool came_back = false;  // This thread's latest copy has been counted as a round trip.
};
constinit thread_local LatestDownload latest_download;

[[gnu::noinline]] Pairing Pair(const SiteTable& sites, ExpressionId download, ExpressionId upload) {
  const Site& down = sites.SiteOf(download);
  const Site& up = sites.SiteOf(upload);
  const bool together = down.file == up.file && down.function == up.function;
  const bool encloses = together && down.line == up.line &&
                        sites.expression(upload).column <= sites.expression(download).column &&
                        sites.expression(upload).end_column > sites.expression(download).end_column;
  return {download, upload, encloses, together && down.line < up.line};
}

// Data that went through numpy or Python has no lineage. Its upload is suspect if it
// encloses the download in the source, or follows it at once with as many bytes.
bool ComesBack(LatestDownload& download, const TransferEvent& upload, ExpressionId expression,
               const SiteTable& sites) {
  if (download.expression == kNowhere || download.work != step_counter.work()) return false;
  Pairing& pairing = download.pairing;
  if (pairing.download != download.expression || pairing.upload != expression) [[unlikely]]
    pairing = Pair(sites, download.expression, expression);
  return pairing.encloses ||
         (pairing.follows && upload.bytes == download.bytes && upload.bytes > kOneElementBytes);
}

[[gnu::hot]] void CountUploadAfterDownload(const TransferEvent& copy, const SiteTable& sites,
                                           const Counter& counter) {
  LatestDownload& download = latest_download;
  const Caller& caller = counter.caller;
  download.came_back = copy.kind == TransferKind::kHostToDevice && !caller.through_library &&
                       !Has(counter.allowed, Rule::kRoundTrip) &&
                       ComesBack(download, copy, caller.expression, sites);
  if (download.came_back) counter.Add(Rule::kRoundTrip, {.cause = download.expression});
  if (copy.kind == TransferKind::kDeviceToDevice) return;
  download.expression = copy.kind == TransferKind::kDeviceToHost ? caller.expression : kNowhere;
  download.bytes = copy.bytes;
  download.work = step_counter.work();
}

// Data that stayed in tensors is known by its lineage, however far apart the two copies are.
void CountDownloadedTensor(const SeenTensorCopy& copy, const Counter& counter) {
  const Lineage& lineage = copy.lineage;
  if (lineage.kind != Lineage::kDownloaded || lineage.uploaded) return;
  counter.Add(Rule::kRoundTrip, {.count = latest_download.came_back ? 0 : 1,
                                 .cause = lineage.cause,
                                 .build_ns = lineage.build_ns});
}

}  // namespace

constexpr AdviceRule advice_rules::kRoundTrip = {
    .on_copy = CountUploadAfterDownload,
    .on_tensor_copy = CountDownloadedTensor,
    .predict_saving = SavingWithoutHostWork,
    .needs_source = true,
    .includes_cause = true,
};

}  // namespace devguard
