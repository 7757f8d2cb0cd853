#include "bindings/repair/earlier_finding.h"

#include "bindings/guard/evidence.h"
#include "guard/process/runtime.h"

namespace devguard {

Explanation EarlierExplanation(Rule rule, ExpressionId repaired, const Stack& stack) {
  const Site& site = Runtime::Get().sites().SiteOf(repaired);
  Explanation explanation;
  for (const Finding& finding : Runtime::Get().findings().Snapshot()) {
    if (finding.rule == rule && finding.site.file == site.file && finding.site.line == site.line)
      explanation = finding.explanation;
  }
  explanation.source = SourceAtSite(stack);
  explanation.origin = site;
  return explanation;
}

}  // namespace devguard
