//! `hearth migrate`.

use super::*;

#[test]
fn a_single_host_becomes_a_cluster_with_all_that_it_had_and_can_go_back() {
    let mut alone = started();
    ["hook", "env"].into_iter().for_each(|name| set_secret(&alone, name, SECRET));
    alone.build("tools", "from = 'base'\nsteps = ['echo built > /note']").success();
    alone.deploy(&format!("template = 'tools'\npool.warm = 0\nsecret_env.TOKEN = 'env'\n{WEBHOOK}")).success();
    let birth = alone.in_session("a", "BIRTH");
    let member = alone.cli(&["key", "create"]).success();
    let delivered = accepted(deliver(&alone.address, "1", "", "'\u{e9}\\0'"));
    alone.answer(&delivered);

    let database = hearth_harness::fresh_postgres_database();
    let mut s3 = S3Server::started();
    let variables = s3.variables();
    let migrate = |server: &Server| {
        let [(_, store), (_, endpoint), credentials @ ..] = variables.clone();
        let mut command = server.command(&["migrate", "--to-database", &database, "--to-store", &store]);
        Output::of(command.args(["--to-endpoint", &endpoint]).envs(credentials))
    };
    migrate(&alone).failure(1, "stop the server first");
    alone.stop();
    s3.stop();
    migrate(&alone).failure(1, "no record was copied");
    s3.start();
    let pack = fs::read_dir(&alone.stored("code")[0]).unwrap().map(|key| key.unwrap().path()).max().unwrap();
    let whole = fs::read(&pack).unwrap();
    fs::write(&pack, &whole[..whole.len() - 9]).unwrap();
    migrate(&alone).failure(1, "is damaged");
    fs::write(&pack, whole).unwrap();
    assert!(migrate(&alone).success().starts_with("Copied and checked"));
    migrate(&alone).failure(1, "in that database already");

    let mut newcomer = alone.sibling();
    variables.iter().for_each(|(name, value)| _ = newcomer.set_variable(name, value));
    newcomer
        .set_variable("HEARTH_DATABASE", &database)
        .set_variable("HEARTH_MASTER_KEY_FILE", alone.data.join("master-key"));
    newcomer.start();
    assert_eq!(newcomer.key, alone.key);
    let seen = "[BIRTH, sh('cat /note'), os.environ['TOKEN']]";
    assert_eq!(newcomer.in_session("a", seen), json!([birth, "built\n", SECRET]));
    newcomer.wire().exchange("GET /fn/probe", &[("X-API-Key", member.trim())], b"").expect(200);
    assert_eq!(accepted(deliver(&newcomer.address, "1", "", "'\u{e9}\\0'")), delivered);
    assert_eq!(newcomer.answer(&delivered), "\u{e9}\0");
    let mut forgetful = alone.sibling();
    variables.iter().for_each(|(name, value)| _ = forgetful.set_variable(name, value));
    forgetful.cli(&["serve"]).failure(1, "whose records are in another database");
    fs::remove_file(forgetful.data.join("control.sock")).unwrap();
    forgetful
        .cli(&["serve", "--data-dir", newcomer.stop().data.to_str().unwrap()])
        .failure(1, "is a host of a cluster");
    newcomer.start().cli(&["function", "rm", "probe", "--force"]).success();

    assert_eq!(alone.start().in_session("a", seen), json!([birth, "built\n", SECRET]));
    assert!(alone.cli(&["node", "list"]).success().contains(&alone.node()));
    alone.cli(&["node", "drain", &alone.node()]).failure(1, "no other host");
}
