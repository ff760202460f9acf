//! Prints what `diff`, `deploy --diff` and `rollout diff` have found.

use anyhow::Result;
use serde_json::{Value, json};
use windrose_api::message::truncated_list;
use windrose_proto::v1::{ClusterDiff, DiffAction, DiffRolloutResponse, FieldDiff, ObjectDiff};

use crate::output;

const NAMED_CLUSTERS: usize = 10;
const SHOWN_WAVES: usize = 20;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum DiffFormat {
    Json,
    /// For a comment on a pull request
    Markdown,
}

/// How to print a diff, and whether it fails the command.
#[derive(Debug, clap::Args)]
pub(crate) struct DiffOptions {
    /// Without it: text
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    pub output: Option<DiffFormat>,
    /// Exit with 3 if there is a difference
    #[arg(long)]
    pub exit_code: bool,
}

/// Ends the command with [`Self::EXIT_CODE`], and with no message.
#[derive(Debug)]
pub(crate) struct DifferenceFound;

/// One diff, ready for each format.
pub(crate) struct DiffReport {
    heading: String,
    lines: Vec<String>,
    json: Value,
    is_different: bool,
}

impl DifferenceFound {
    /// 1 is an error, and 2 a mistake in the command line.
    pub(crate) const EXIT_CODE: u8 = 3;
}

impl std::fmt::Display for DifferenceFound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("there is a difference")
    }
}

impl std::error::Error for DifferenceFound {}

impl DiffOptions {
    /// JSON has one document for each report.
    pub(crate) fn print(&self, reports: &[DiffReport]) -> Result<()> {
        for report in reports {
            match self.output {
                None => [&report.heading].into_iter().chain(&report.lines).try_for_each(output::line)?,
                Some(DiffFormat::Json) => output::json(&report.json)?,
                Some(DiffFormat::Markdown) => report.markdown().iter().try_for_each(output::line)?,
            }
        }
        match self.exit_code && reports.iter().any(|report| report.is_different) {
            true => Err(DifferenceFound.into()),
            false => Ok(()),
        }
    }
}

impl DiffReport {
    /// `title` is like `app shop/web`.
    pub(crate) fn of_rollout(title: &str, response: &DiffRolloutResponse, shows_all: bool) -> Self {
        let unchanged = output::counted(response.unchanged_cluster_count, "cluster");
        let is_different =
            !response.diffs.is_empty() || response.omitted_cluster_count > 0 || !response.settings.is_empty();
        let group = |diff: &ClusterDiff| {
            let objects: Vec<_> = diff.objects.iter().map(object_json).collect();
            json!({"clusters": diff.clusters, "action": action_name(diff.action()), "failure": diff.failure, "objects": objects})
        };
        let waves = response.waves.iter().map(|wave| {
            json!({"placement": wave.placement, "number": wave.number, "gates": wave.gates, "clusters": wave.clusters})
        });
        Self {
            heading: format!("{title}, revision {}: {unchanged} unchanged", response.revision),
            lines: rollout_lines(response, shows_all),
            json: json!({
                "subject": title,
                "revision": response.revision,
                "different": is_different,
                "unchangedClusters": response.unchanged_cluster_count,
                "omittedClusters": response.omitted_cluster_count,
                "diffs": response.diffs.iter().map(group).collect::<Vec<_>>(),
                "settings": fields_json(&response.settings),
                "waves": waves.collect::<Vec<_>>(),
                "notes": response.notes,
            }),
            is_different,
        }
    }

    pub(crate) fn of_revisions(title: &str, [from, to]: [i64; 2], objects: &[ObjectDiff]) -> Self {
        let is_different = !objects.is_empty();
        let changes: Vec<_> = objects.iter().map(object_json).collect();
        Self {
            heading: format!(
                "{title}, from revision {from} to {to}: {}",
                output::counted(objects.len(), "change")
            ),
            lines: object_lines(objects),
            json: json!({"subject": title, "from": from, "to": to, "different": is_different, "objects": changes}),
            is_different,
        }
    }

    /// All of the users' text is inside a fence that is longer than any run of backticks in it.
    fn markdown(&self) -> Vec<String> {
        let mut lines = vec![format!("### {}", self.heading), String::new()];
        let body = self.lines.iter().skip_while(|line| line.is_empty());
        let longest = body.clone().flat_map(|line| line.split(|c| c != '`').map(str::len)).max();
        if let Some(longest) = longest {
            let fence = "`".repeat(longest.max(2) + 1);
            lines.push(format!("{fence}diff"));
            // A sign is coloured only in the first column.
            lines.extend(body.map(|line| line.strip_prefix("  ").unwrap_or(line).to_owned()));
            lines.extend([fence, String::new()]);
        }
        lines
    }
}

fn action_name(action: DiffAction) -> String {
    action.as_str_name().trim_start_matches("DIFF_ACTION_").to_lowercase()
}

fn object_json(diff: &ObjectDiff) -> Value {
    let object = diff.object.as_ref().map(|object| {
        json!({"group": object.group, "kind": object.kind, "namespace": object.namespace, "name": object.name})
    });
    json!({"object": object, "action": action_name(diff.action()), "fields": fields_json(&diff.fields)})
}

fn fields_json(fields: &[FieldDiff]) -> Value {
    fields
        .iter()
        .map(|field| json!({"path": field.path, "before": field.before, "after": field.after}))
        .collect()
}

fn rollout_lines(response: &DiffRolloutResponse, shows_all: bool) -> Vec<String> {
    let [most_clusters, most_waves] = if shows_all { [usize::MAX; 2] } else { [NAMED_CLUSTERS, SHOWN_WAVES] };
    let named = |clusters: &[String]| truncated_list(clusters, most_clusters, clusters.len());
    let mut lines = Vec::new();
    if !response.settings.is_empty() {
        lines.extend([String::new(), "the app's settings would change:".to_owned()]);
        lines.extend(response.settings.iter().map(field_line));
    }
    for diff in &response.diffs {
        let verb = match diff.action() {
            DiffAction::Add => "gain it",
            DiffAction::Remove => "lose it",
            DiffAction::Fail => "fail",
            DiffAction::Change | DiffAction::Unspecified => "change",
        };
        let count = output::counted(diff.clusters.len(), "cluster");
        lines.extend([String::new(), format!("{count} would {verb}: {}", named(&diff.clusters))]);
        lines.extend((!diff.failure.is_empty()).then(|| format!("  ! {}", diff.failure)));
        lines.extend(object_lines(&diff.objects));
    }
    if response.omitted_cluster_count > 0 {
        let count = output::counted(response.omitted_cluster_count, "more cluster");
        lines.extend([String::new(), format!("{count} would change in other ways; see `windrose render`")]);
    }
    lines.extend((!response.waves.is_empty() || !response.notes.is_empty()).then(String::new));
    for wave in response.waves.iter().take(most_waves) {
        let gates = wave.gates.iter().map(|gate| format!(", after gate {gate}")).collect::<String>();
        lines.push(format!("wave {} of {}{gates}: {}", wave.number, wave.placement, named(&wave.clusters)));
    }
    if response.waves.len() > most_waves {
        lines.push(format!("and {}", output::counted(response.waves.len() - most_waves, "more wave")));
    }
    lines.extend(response.notes.iter().map(|note| format!("note: {note}")));
    lines
}

fn object_lines(objects: &[ObjectDiff]) -> Vec<String> {
    let mut lines = Vec::new();
    for object in objects {
        let sign = match object.action() {
            DiffAction::Add => '+',
            DiffAction::Remove => '-',
            _ => '~',
        };
        let name = object.object.as_ref().map_or("the work's settings".to_owned(), output::object);
        lines.push(format!("  {sign} {name}"));
        lines.extend(object.fields.iter().map(field_line));
    }
    lines
}

fn field_line(FieldDiff { path, before, after }: &FieldDiff) -> String {
    let [before, after] = [before, after].map(|value| value.as_deref().unwrap_or("(none)"));
    format!("      {path}: {before} -> {after}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_can_end_the_code_block_of_a_comment() {
        let field = FieldDiff { path: "/data/a".into(), before: None, after: Some("````<b>@team".into()) };
        let object = ObjectDiff { object: None, action: DiffAction::Change.into(), fields: vec![field] };
        let lines = DiffReport::of_revisions("app a/b", [1, 2], &[object]).markdown();
        assert_eq!([&lines[2], &lines[lines.len() - 2]], ["`````diff", "`````"]);
        assert_eq!(DiffReport::of_revisions("app a/b", [1, 1], &[]).markdown().len(), 2);
    }
}
