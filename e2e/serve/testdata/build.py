"""Templates that the SDK builds, on the image that the test serves as e2bdev/base."""

# mypy: disable-error-code="import-not-found"

import tempfile
from pathlib import Path

from e2b import BuildException, Sandbox, Template

context = Path(tempfile.mkdtemp())
(context / "src").mkdir()
(context / "src/a.txt").write_text("a")
(context / "src/b.md").write_text("b")
template = (
    Template(file_context_path=context)
    .from_base_image()
    .copy("src/*.txt", "texts")
    .set_envs({"WHO": "world", "GREETING": "hello $WHO"})
    .set_workdir("/app")
    .copy("src", "lib/", user="root", mode=0o750)
    .run_cmd("echo $GREETING from $(id -un) | tee said")
    .set_start_cmd("sleep 0.2; echo $$ >/app/pid; exec sleep 9999", "grep -q '[9]999' /proc/$(cat /app/pid || echo 0)/cmdline")
)
logs: list[str] = []
first = Template.build(template, "app", cpu_count=1, memory_mb=512, on_build_logs=lambda entry: logs.append(entry.message))
assert "hello world from user" in logs and "cached" not in logs, logs

box = Sandbox.create("app")
assert box.commands.run("id -un; pwd; echo $GREETING; kill -0 $(cat pid)").stdout == "user\n/app\nhello world\n"
listing = box.commands.run("stat -c '%n %U %a' /app lib/b.md /home/user/texts/*; id -un", user="root").stdout
assert listing == "/app user 755\nlib/b.md root 750\n/home/user/texts/a.txt user 644\nroot\n", listing
box.files.write("note", "mine")
assert box.files.get_info("/app/note").owner == "user"
assert box.files.make_dir("/made") and box.files.get_info("/made").owner == "user"
assert box.commands.run("mkdir /other || echo refused").stdout == "refused\n"
copy = Sandbox.create(box.create_snapshot().snapshot_id)
assert copy.commands.run("id -un; cat note; kill -0 $(cat pid)").stdout == "user\nmine"
copy.kill()
box.kill()

logs.clear()
second = Template.build(template, "app", cpu_count=1, memory_mb=512, on_build_logs=lambda entry: logs.append(entry.message))
assert logs.count("cached") == 5 and not any(line.startswith("record") for line in logs), logs
assert first.build_id != second.build_id
Sandbox.create(f"app:{first.build_id}").kill()

Template.assign_tags("app", ["stable", "old"])
Template.remove_tags("app", "old")
assert sorted(t.tag for t in Template.get_tags("app")) == ["default", "stable"]
assert Template.exists("app") and [t.names for t in Template.list().next_items()] == [["app"]]

try:
    Template.build(Template().from_template("app:stable").run_cmd("cat said; exit 3"), "broken", cpu_count=1, memory_mb=512)
except BuildException as error:
    assert "failed to run command 'cat said; exit 3'" in str(error) and "status 3" in str(error), error
else:
    raise AssertionError("the build did not fail")
assert not Template.exists("broken")
