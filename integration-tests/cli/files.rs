//! Files as people save them.

use serde_json::{Value, json};

use super::assert_has;
use crate::support::{Cli, Rest, sandbox};

const PLACEMENT: &str = "\
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata:
  name: NAME
spec:
  numberOfClusters: 1
";

#[tokio::test]
async fn scalars_mean_what_they_mean_to_the_real_kubectl() {
    let hub = sandbox().await.hub();
    let document = |yaml: &str| format!("apiVersion: a/v1\nkind: A\nmetadata: {{name: a}}\nvalue: {yaml}\n");
    let kubectl = async |text: &str| {
        let args = ["annotate", "--local", "-f", "-", "-o", "json", "a=b"];
        hub.kubectl_with_input(args, text).await
    };
    let table = include_str!("../../libs/document/testdata/values.txt");
    let texts = table.lines().filter_map(|line| line.rsplit_once(" => ")).map(|(yaml, _)| document(yaml));
    let (good, bad): (Vec<_>, Vec<_>) = texts.partition(|text| windrose_document::parse(text).is_ok());

    let answer = kubectl(&good.join("---\n")).await.unwrap();
    let theirs: Vec<Value> =
        serde_json::Deserializer::from_str(&answer).into_iter().map(Result::unwrap).collect();
    assert_eq!(theirs.len(), good.len());
    for (text, theirs) in good.iter().zip(theirs) {
        let ours = &windrose_document::parse(text).unwrap()[0].value["value"];
        // Go writes a large double with no exponent.
        let is_same_double = ours.is_f64() && ours.as_f64() == theirs["value"].as_f64();
        assert!(*ours == theirs["value"] || is_same_double, "{text}: {ours} and {}", theirs["value"]);
    }
    for text in bad {
        assert!(kubectl(&text).await.is_err(), "kubectl takes {text}");
    }
}

#[tokio::test]
async fn a_mistake_is_reported_at_its_line_and_nothing_is_applied() {
    let cli = Cli(sandbox().await);
    let [first, second] = ["cli-first", "cli-second"].map(|name| PLACEMENT.replace("NAME", name));
    for (mistake, expected) in [
        ("  predicates:\n    - requiredClusterSelecter:\n        labelSelector: {}\n", "standard input:15: "),
        ("  numberOfClusters: 2\n", "standard input:14: duplicate key"),
        ("  sortBy: Luck\n", "standard input:14: "),
    ] {
        let said = cli.run("apply -f -", &format!("{first}---\n{second}{mistake}")).await.unwrap_err();
        assert_has(&said, &[expected]);
    }
    let app = "apiVersion: v1\nkind: Service\nmetadata: {name: a}\nspec:\n  ports:\n  - port: 80\n    targtPort: 1\n";
    let said = cli.run("deploy cli-first -f -", app).await.unwrap_err();
    assert_has(&said, &["standard input:7: spec.ports[0].targtPort: unknown field"]);
    cli.run("deploy cli-first -f - --allow-unknown-fields --dry-run", app).await.unwrap();
    let work = include_str!("../../examples/work.yaml").replace(" data:", " dta:");
    let said = cli.run("apply -f -", &format!("{first}---\n{work}")).await.unwrap_err();
    let line = 8 + work.lines().position(|line| line.contains("dta:")).unwrap();
    assert_has(&said, &[&format!("standard input:{line}: "), "manifests[0].dta: unknown field"]);
    cli.run("apply -f - --allow-unknown-fields --dry-run", &work).await.unwrap();

    // What kubectl ignores after a `...` must not go missing from an app.
    cli.run("apply -f - --dry-run", &format!("{first}  predicates:\n...\n  sortBy: Luck\n")).await.unwrap();
    let live = first.replace("cli-first", "cli-cut");
    cli.run("apply -f -", &format!("{live}  predicates: [{{}}]\n")).await.unwrap();
    let said = cli.run("apply -f -", &format!("{live}  predicates:\n...\n  - {{}}\n")).await.unwrap_err();
    assert_has(&said, &["cuts short may not change it"]);
    cli.ok("delete placement cli-cut").await;
    let said = cli.run("deploy cli-first -f -", &app.replace("    targt", "...\n    target")).await;
    assert_has(&said.unwrap_err(), &["standard input:8: "]);
    assert_has(
        &cli.run("deploy cli-first -f -", "").await.unwrap_err(),
        &["standard input holds no resource"],
    );
    assert_has(&cli.run("get placement cli-first", "").await.unwrap_err(), &["NotFound"]);
}

#[tokio::test]
async fn an_export_that_powershell_saved_changes_nothing() {
    let sandbox = sandbox().await;
    let folder = tempfile::tempdir().unwrap();
    let cli = Cli(sandbox);
    let head = "apiVersion: cluster.open-cluster-management.io/v1beta2\nmetadata: {name: cli-saved}\nkind: ManagedClusterSet";
    // In a namespace of its own, where the binding changes nobody's choice of clusters.
    sandbox.hub().kubectl(["create", "namespace", "cli-saved"]).await.unwrap();
    let placement = PLACEMENT.replace("NAME", "cli-saved");
    let clean =
        format!("{placement}---\n{head}Binding\nspec: {{clusterSet: cli-saved}}\n---\n{head}\nspec: {{}}\n");
    let said = cli.run("apply -f - -n cli-saved", &clean).await.unwrap();
    assert!(said.starts_with("managedclusterset cli-saved created"), "{said}");

    let kinds = "placement,managedclusterset,managedclustersetbinding";
    let get = ["get", kinds, "cli-saved", "-n", "cli-saved", "-o", "yaml", "--show-managed-fields"];
    let export = format!("\u{feff}{}", sandbox.hub().kubectl(get).await.unwrap().replace('\n', "\r\n"));
    let bytes: Vec<_> = export.encode_utf16().flat_map(u16::to_le_bytes).collect();
    std::fs::write(folder.path().join("export.yaml"), bytes).unwrap();
    let said = cli.ok(&format!("apply -f {}", folder.path().display())).await;
    assert_eq!(said.matches(" unchanged").count(), 3, "{said}");
    assert_eq!(
        cli.ok(&format!("delete -f {}", folder.path().display())).await.matches(" deleted").count(),
        3
    );
}

#[tokio::test]
async fn an_export_from_one_cluster_runs_on_another_with_what_its_author_chose() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let source = &sandbox.clusters()[0];
    let target = Rest::of(&sandbox.clusters()[2]);
    let clean = "
{apiVersion: v1, kind: Service, metadata: {name: cli-ports},
 spec: {type: NodePort, ports: [{name: chosen, port: 80, nodePort: 30011}, {name: any, port: 81}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: cli-headless}, spec: {clusterIP: None}}
---
{apiVersion: batch/v1, kind: Job, metadata: {name: cli-once},
 spec: {template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}}";
    // Each way to write an object stores what was declared differently.
    for (write, shown) in [("apply", "false"), ("create", "true")] {
        source.kubectl_with_input([write, "-f", "-"], clean).await.unwrap();
        let get = ["get", "-f", "-", "-o", "yaml", &format!("--show-managed-fields={shown}")];
        let export = source.kubectl_with_input(get, clean).await.unwrap();
        source.kubectl_with_input(["delete", "-f", "-"], clean).await.unwrap();

        cli.run("deploy cli-export -f - -l env=staging --timeout 3m", &export).await.unwrap();
        let stored = cli.ok("get app cli-export -o json").await;
        for (field, count) in [("clusterIP", 1), ("nodePort", 1), ("30011", 1), ("controller-uid", 0)] {
            assert_eq!(stored.matches(field).count(), count, "{field} after {write} in {stored}");
        }
    }
    let headless = target.get("/api/v1/namespaces/default/services/cli-headless").await.unwrap();
    assert_eq!(headless["spec"]["clusterIPs"], json!(["None"]));
    cli.ok("delete app cli-export").await;
}
