#include "bindings/guard/cures.h"

#include "guard/base/uncounted.h"
#include "guard/report/report.h"

namespace devguard {

std::optional<Cure> FindCure(const char* name, absl::FunctionRef<py::dict()> facts) {
  std::optional<Cure> cure = Cure{};
  TryExplaining([&] {
    const InsideGuard inside;
    const Uncounted uncounted;
    const auto found = python.find_cure(name, facts());
    cure = found ? std::optional(Cure{ExplanationFromJson(found->first), found->second})
                 : std::nullopt;
  });
  return cure;
}

Cure FindCure(const char* name, const Stack& stack, absl::FunctionRef<py::dict()> facts) {
  if (stack.to_site == 0) return {};
  const auto with_frames = [&] {
    return py::dict("frames"_a = ToPython(stack), "site"_a = stack.to_site - 1, **facts());
  };
  return FindCure(name, with_frames).value_or(Cure{});
}

py::object SpanOf(ExpressionId id) {
  if (id == kNowhere) return py::none();
  const SiteTable& sites = Runtime::Get().sites();
  const Expression& expression = sites.expression(id);
  const Site& site = sites.site(expression.site);
  return py::make_tuple(site.file, site.line, expression.end_line, expression.column,
                        expression.end_column);
}

ExpressionId ExpressionAt(py::handle span, py::handle function) {
  const auto [file, line, end_line, column, end_column] =
      span.cast<std::tuple<py::str, int, int, int, int>>();
  SiteTable& sites = Runtime::Get().sites();
  return sites.InternExpression(
      {sites.InternSite({Utf8(file), line, Utf8(function)}), end_line, column, end_column});
}

py::object ToPython(Call::Position position) {
  return position.keyword != nullptr ? py::reinterpret_borrow<py::object>(position.keyword)
                                     : py::int_(position.index);
}

std::string StatementText(ExpressionId expression) {
  std::string text;
  TryExplaining([&] {
    const InsideGuard inside;
    text = Utf8(python.statement_text(SpanOf(expression)));
  });
  return text;
}

}  // namespace devguard
