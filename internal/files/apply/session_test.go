package apply

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// useGit gives git settings of its own, and a clock that stands still.
func useGit(t *testing.T) {
	testenv.NeedProgram(t, "git")
	settings := filepath.Join(t.TempDir(), "config")
	must(t, os.WriteFile(settings, []byte("[user]\nname=User\nemail=u@t.test\n[init]\ndefaultBranch=main\ntemplateDir=\n[protocol \"file\"]\nallow=always\n[advice]\ndetachedHead=false\n"), 0o644))
	for name, value := range map[string]string{
		"GIT_CONFIG_GLOBAL": settings, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C", "GIT_AUTHOR_DATE": "1700000000 +0100", "GIT_COMMITTER_DATE": "1700000000 +0100",
	} {
		t.Setenv(name, value)
	}
}

// shell runs a script, in which `save NAME [TEXT]` commits a file and `age` makes the files old enough for the index.
func shell(t *testing.T, dir, script string) string {
	t.Helper()
	const helpers = `save() { mkdir -p "$(dirname "$1")"; echo "${2:-$1}" >>"$1"; git add -A; git commit -qm "$1"; }
		age() { git ls-files -z | xargs -0 touch -d 2020-01-01; git update-index -q --refresh; }; `
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", helpers+script)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
	}
	return strings.Join(strings.Fields(string(out)), " ")
}

func openTree(t *testing.T, dir string) workspace.Tree {
	root, err := os.OpenRoot(dir)
	must(t, err)
	t.Cleanup(func() { _ = root.Close() })
	return workspace.Tree{Root: root}
}

// copyOf returns a new directory with what a sandbox gets of another.
func copyOf(t *testing.T, dir string, o workspace.CopyOptions) string {
	selected, err := workspace.OpenCopy(dir, o)
	must(t, err)
	defer selected.Close()
	var sent bytes.Buffer
	archive := tar.NewWriter(&sent)
	must(t, tarfile.Packer{Skip: func(name string, info fs.FileInfo) bool {
		return name != dir && selected.Skips(name[len(dir)+1:], info.IsDir())
	}}.Pack(archive, dir, "."))
	must(t, errors.Join(selected.ArchiveRepositories(archive, ".", func(int64) error { return nil }), archive.Close()))

	into := t.TempDir()
	extractor := tarfile.Extractor{Root: openTree(t, into).Root, Symlinks: true}
	must(t, tarfile.Each(&sent, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
		return extractor.Extract(header.Name, header, content)
	}))
	return into
}

// runSession does with a directory and a script what a sandbox does. It returns the record's files
// and the script's output. The directory is copied twice, as when a batch sends it to a node.
func runSession(t *testing.T, dir, script string, hidden ...string) (Texts, string) {
	t.Helper()
	onNode := copyOf(t, dir, workspace.CopyOptions{Hidden: hidden})
	box := copyOf(t, onNode, workspace.CopyOptions{Within: onNode})
	tree := openTree(t, box)
	var stored, start, changes, commits bytes.Buffer
	must(t, tree.Save(&stored))
	origin, err := tree.Begin(&start)
	must(t, err)
	output := shell(t, box, script)

	baseline, err := workspace.Load(bytes.NewReader(stored.Bytes()))
	must(t, err)
	patchReport, err := tree.Diff(&changes, baseline, origin)
	must(t, err)
	report, err := openTree(t, "/").WriteCommits(&commits, box, origin)
	must(t, err)
	for _, omission := range append(patchReport.Omitted, report.Omitted...) {
		output = strings.TrimSpace(output + " omitted:" + strings.Fields(omission.What)[0])
	}
	return Texts{changes.Bytes(), start.Bytes(), commits.Bytes()}, output
}

func applyTexts(t *testing.T, texts Texts, o Options) error {
	work, err := Parse(texts)
	if err != nil {
		return err
	}
	o.Branch, o.Namespace, o.Message = "agent", "p", "rest"
	applied, err := work.Apply(t.Context(), o)
	return errors.Join(append(applied.Failed, err)...)
}

const (
	log      = "git log --format=%s agent; "
	names    = "git ls-tree -r --name-only agent; "
	withLib  = "git init -q ../lib; (cd ../lib; save l); git submodule -q add ../lib lib; git commit -qm lib; "
	withKey  = "git-crypt init; save .gitattributes '*.key filter=git-crypt'; save a.key SECRET; save b.key SECRET2; age; "
	withLFS  = "git lfs install --local >/dev/null; git lfs track '*.bin' >/dev/null; save a.bin small; save b.bin other; age; "
	noSecret = "git cat-file --batch-all-objects --batch | grep -ac SECRET || true; "
)

// Each case starts from a repository with the commits "a" and "b".
func TestSessions(t *testing.T) {
	useGit(t)
	testenv.NeedProgram(t, "git-lfs")
	testenv.NeedProgram(t, "git-crypt")
	for name, c := range map[string]struct {
		// before and after run in the user's repository, and from is the workspace in that.
		before, from, agent, after string
		hidden                     string
		o                          Options
		// The agent's output comes before that of check. With same, that must be the agent's own again.
		check, want string
		// patchOnly makes the record one of the first release.
		patchOnly bool
		// With a refusal there is no branch, and with a failure there is.
		refusal, failure string
		same             bool
	}{
		"commits keep their IDs": {agent: "save c; GIT_AUTHOR_NAME=Agent save d; git rev-parse HEAD", check: "git rev-parse agent", same: true},
		"and then the rest":      {agent: "save c; echo more >>c", check: log + "git show agent:c", want: "rest c b a c more"},
		"a merge": {
			agent: "git switch -qc side HEAD~; save c; git switch -q main; git merge -q --no-edit side >/dev/null; git rev-parse main side",
			check: "git rev-parse agent p/side", same: true,
		},
		"a rebase":       {agent: "git switch -qc side HEAD~; save c; git rebase -q main; git rev-parse HEAD", check: "git rev-parse agent", same: true},
		"an amend":       {agent: "echo 2 >b; git commit -qa --amend -m new; git rev-parse HEAD", check: "git rev-parse agent", same: true},
		"a reset":        {agent: "git reset -q --hard HEAD~", check: log + names, want: "a a"},
		"empty commits":  {agent: "git commit -q --allow-empty --allow-empty-message -m ''; git rev-parse HEAD", check: "git rev-parse agent", same: true},
		"tags":           {agent: "git tag light HEAD~; save c; git tag -am note v1; git rev-parse light v1", check: "git rev-parse p/tags/light p/tags/v1", same: true},
		"stashes":        {agent: "echo 1 >a; git stash -q; echo 2 >new; git stash -qu; git rev-parse stash@{0} stash@{1}", check: "git rev-parse p/stash p/stash-1", same: true},
		"detached HEAD":  {before: "git checkout -q HEAD~", agent: "save c", check: log, want: "c a"},
		"left detached":  {agent: "git checkout -q --detach; save c; git rev-parse HEAD; git checkout -q main", check: "git for-each-ref --format='%(objectname)' refs/p", same: true},
		"an orphan":      {agent: "git switch -q --orphan pages; save c; git switch -q main", check: log + "git log --format=%s p/pages", want: "b a c"},
		"a new .git":     {agent: "rm -rf .git; git init -q; save c", check: log + names + "git log --format=%s p/main", want: "rest b a a b c c"},
		"clashing names": {agent: "git branch tags; git tag v1", check: "git for-each-ref --format='%(refname)' refs/p", want: "refs/p/tags refs/p/tags-v1-2"},
		"packs": {
			before: "for n in 1 2 3; do seq ${n}000 >a; save b; done; git switch -qc hidden; seq 4000 >a; save z; git switch -q main; git gc -q --aggressive",
			agent:  "git fsck --full; git verify-pack .git/objects/pack/*.idx; for n in 5 6 7; do seq ${n}000 >a; save c; done; git gc -q; git rev-parse HEAD",
			check:  "git rev-parse agent", same: true,
		},
		"renames, types and names": {
			agent: `git mv a 'é ☃'; rm b; ln -s x b; save "$(printf 'q"\377')"; rm b; save b/in; chmod +x b/in; save c; git rev-parse HEAD`,
			check: "git rev-parse agent", same: true,
		},
		"uncommitted work in a work tree": {
			agent: "git worktree add -q .trees/w -b side; cd .trees/w; save c; echo 1 >d; rm a",
			check: names + "git ls-tree --name-only p/side; git ls-tree --name-only p/worktrees/w", want: "a b a b c b c d",
		},
		"the user's uncommitted files, which then change": {
			before: "echo 1 >helper; echo dirty >a; rm b", agent: "echo 2 >c", after: "echo later >helper; git checkout -q .",
			check: names + "git show agent:helper agent:a; git diff --name-only agent~ agent", want: "a c helper 1 dirty c",
		},
		"and with commits":             {before: "echo 1 >helper", agent: "echo 2 >a; git commit -qam c", check: names + "git log -1 --format=%s agent~", want: "a b helper c"},
		"a large one that has changed": {before: "head -c 5M /dev/zero >big", agent: "echo 2 >c", after: "echo >>big", refusal: `"big": it was uncommitted`},
		"a staged change":              {before: "echo 1 >c; git add c; git update-index --index-version 4", agent: "git status --short; git fsck", check: names, want: "A c a b c"},
		"a sparse checkout": {
			before: "save in/c; save out/d; git sparse-checkout set --cone --sparse-index in", agent: "git status --short; save in/e", check: names, want: "a b in/c in/e out/d",
		},
		"a shallow clone":    {before: "git rev-parse HEAD >.git/shallow", agent: "git log --format=%s; save c", check: log, want: "b c b"},
		"a linked work tree": {before: "git worktree add -q ../linked -b side; cd ../linked; save c", from: "../linked", agent: "git branch; save d", check: log, want: "* side d c b a"},
		"borrowed objects":   {before: "git clone -qs . ../clone", from: "../clone", agent: "git fsck; save c", check: log, want: "c b a"},
		"no commit yet":      {before: "rm -rf .git; git init -q", agent: "save c", check: log + names, want: "c a b c"},
		"no repository":      {before: "mv .git ../away", agent: "ls -A; echo 2 >a", after: "mv ../away .git", check: log + "git show agent:a", want: "a b rest b a 2"},
		"SHA-256": {
			before: "rm -rf .git; git init -q --object-format=sha256; save a; git gc -q; save b", agent: "git fsck; save a; git gc -q; git rev-parse HEAD",
			check: "git rev-parse agent", same: true,
		},
		"a subdirectory": {
			before: `save .gitignore "$(printf 'node_modules/\n/app/.env')"; save app/c`, from: "app",
			agent: "git ls-files; mkdir node_modules; touch node_modules/x .env; git commit -q --amend -m first; save d; rm -r .git/info", check: log + names,
			want: "c d first app/c .gitignore b a .gitignore a app/c app/d b",
		},
		"a withheld file in HEAD": {before: "save t/test SECRET", hidden: "t", agent: noSecret + "git status --short; save c", check: log + names, want: "0 c t/test b a a b c t/test"},
		"a withheld file in history": {
			before: "save old SECRET; git rm -q old; save c; save d; echo SECRET >test", hidden: "test", agent: noSecret + "git log --format=%s; git fsck; save e",
			check: log, want: "0 d c e d c old b a",
		},
		"a withheld .git": {before: "save .paddockignore .git; echo 1 >helper", agent: "test ! -e .git; echo 2 >c", check: names, want: ".paddockignore a b c helper"},
		"line ends": {
			before: `printf 'kept\r\n' >old.txt; save old.txt; save .gitattributes "$(printf '*.txt text=auto\n*.bat eol=crlf\n*.c ident')"; save x.bat; save i.c '$Id$'; rm x.bat i.c; git checkout -q .`,
			agent:  `printf 'two\r\n' | tee -a x.bat old.txt >new.txt; echo more >>i.c`,
			check:  `git show agent:x.bat agent:new.txt agent:old.txt agent:i.c | tr '\r' R`, want: "x.bat two two keptR old.txt twoR $Id$ more",
		},
		"a filter of the project's": {
			before: `save up.sh 'tr a-z A-Z'; git config filter.up.clean 'sh ./up.sh'; save .gitattributes '*.up filter=up'`,
			agent:  "echo low >x.up; echo 'exit 1' >up.sh; : >.gitattributes", check: "git show agent:x.up", want: "LOW",
		},
		"git-crypt": {
			before: withKey, agent: "git status --short; git mv b.key c.key; save a.key SECRET3; touch c.key; rm .gitattributes; save new.key SECRET4; echo SECRET5 >>a.key",
			check: noSecret + "for f in agent:a.key agent~:a.key agent~2:c.key agent:c.key agent:new.key; do git cat-file blob $f | git-crypt smudge; done",
			want:  "0 SECRET SECRET3 SECRET5 SECRET SECRET3 SECRET2 SECRET2 SECRET4",
		},
		"git-crypt, checked out": {before: withKey, agent: "echo 2 >>a.key", o: Options{Worktree: "../review"}, check: "cat ../review/*.key; git -C ../review ls-files", want: "SECRET 2 SECRET2 .gitattributes a a.key b b.key"},
		"the agent's attributes are checked out, and not obeyed": {
			before: "git config filter.up.smudge 'tr a-z A-Z'; save d/.gitattributes '* -text'", agent: "save .gitattributes '* filter=up'; save d/e; git rm -q d/.gitattributes",
			o: Options{Worktree: "../review"}, check: "cd ../review; cat a .gitattributes; ls -A d; git status --short", want: "a * filter=up e",
		},
		"git-crypt, locked": {before: withKey, agent: "echo SECRET >new.key", after: "git-crypt lock", refusal: "in plain text"},
		"LFS": {
			before: withLFS, agent: "git status --short; seq 1000 >a.bin; save c; echo 2 >>b.bin", o: Options{Worktree: "../review"},
			check: "git lfs ls-files -n agent; git lfs ls-files -n agent~; wc -l <../review/a.bin; cat ../review/b.bin; git -C ../review status --short", want: "a.bin b.bin a.bin b.bin 1000 other 2",
		},
		"LFS in the sandbox too": {
			before: withLFS, agent: "git lfs install --local >/dev/null; save a.bin two; save a.bin three; git rev-parse HEAD",
			check: "git rev-parse agent; git lfs fsck --objects agent >/dev/null", same: true,
		},
		"an edit in a submodule": {
			before: withLib, agent: "echo 2 >>lib/l; echo 2 >a", check: "git -C lib show $(git rev-parse agent:lib):l; git -C lib branch --list agent; git status --short", want: "l 2 agent",
		},
		"commits in a submodule": {before: withLib, agent: "(cd lib; save m); save c; git rev-parse HEAD HEAD:lib", check: "git rev-parse agent; git -C lib rev-parse agent", same: true},
		"an untouched submodule": {before: withLib, agent: "save c", after: "git submodule -q deinit lib", check: log, want: "c lib b a"},
		"a removed submodule":    {before: withLib, agent: "rm -rf lib; git rm -q lib; git commit -qm gone", check: log + names, want: "gone lib b a .gitmodules a b"},
		"a submodule that is moved on without a checkout": {
			before: withLib + "git submodule -q deinit lib", agent: "git update-index --cacheinfo 160000,$(git rev-parse HEAD),lib; git commit -qm bump; git rev-parse HEAD",
			check: "git rev-parse agent", same: true,
		},
		"a submodule that the agent checks out": {
			before: withLib + `git config -f .gitmodules submodule.lib.url "$PWD/../lib"; save c; git submodule -q deinit lib`, after: "git submodule -q update --init",
			agent: "git submodule -q update --init; (cd lib; save m); save d; git rev-parse HEAD", check: "git rev-parse agent", same: true,
		},
		"nested submodules": {
			before: "git init -q ../mid; cd ../mid; save m; " + withLib + "cd ../repo; git submodule -q add ../mid mid; git submodule -q update --init --recursive; save c",
			agent:  "echo 2 >>mid/lib/l", check: "git -C mid/lib show $(git -C mid rev-parse $(git rev-parse agent:mid):lib):l", want: "l 2",
		},
		"a missing submodule": {before: withLib, agent: "echo 2 >lib/l", after: "git submodule -q deinit lib", refusal: "git submodule update"},
		"another base": {
			before: "seq 20 >n; save c", agent: "sed -i 18d n; save d; sed -i 15d n", after: "sed -i 2d n; save e", o: Options{Base: "HEAD"},
			check: log + "git show agent:n | wc -l", want: "rest d e c b a 17",
		},
		"a conflict with it": {agent: "echo 2 >a", after: "save a 3", o: Options{Base: "HEAD"}, refusal: "does not fit"},
		"flagged files are skipped in every commit": {
			agent: "save Makefile; git rm -q Makefile; save c; git switch -qc side; save .github/ci; git switch -q main", o: Options{SkipFlagged: true},
			check: "git log --format= --name-only agent p/side", want: "c b a",
		},
		"a commit comes without what it cannot have": {
			agent: `echo 1 >c; echo 2 >d; git add .; git commit -qm both; rm -f .git/objects/$(git hash-object d | sed 's,..,&/,'); echo 3 >>d; git commit -qam again`,
			check: "git ls-tree --name-only agent~; git show agent:d", want: "omitted:d a b c 2 3",
		},
		"an index that the agent splits": {agent: "save c; git update-index --split-index", check: log, want: "omitted:the c b a"},
		"a tag that is not of a commit":  {agent: "git tag blob HEAD:a; save c", check: log, want: "omitted:refs/tags/blob c b a"},
		"a branch on a commit that the user lacks": {
			before: "git clone -q . ../up; cd ../up; save u", agent: `git fetch -q --depth 1 "file://$UP"; git switch -qc side FETCH_HEAD; save c; git switch -q main; save d`,
			check: log, want: "d b a", failure: "fetch that",
		},
		"a record with only a patch": {
			before: withLib + withKey + "echo dirty >>a", agent: "echo 2 | tee -a a a.key >>lib/l", patchOnly: true,
			check: noSecret + "git diff --name-only main agent~; git cat-file --filters agent:a.key; git -C lib show agent:l", want: "0 a SECRET 2 l 2",
		},
		"a file that is no longer tracked": {
			before: "save .env", agent: "git rm -q --cached .env; save .gitignore .env", check: log + names, want: ".gitignore .env b a .gitignore a b",
		},
		"an ignored file outlives .git": {
			before: "save x.log; save .gitignore '*.log'", agent: "rm -rf .git; git init -q; echo 2 >>x.log; save c", check: "git show agent:x.log", want: "x.log 2",
		},
		"changes that git overlooks": {
			before: "save c; git update-index --skip-worktree a; git update-index --assume-unchanged b c; echo SECRET | tee a >b; rm c",
			agent:  "cat a b c; echo 2 >>b", check: noSecret + log + "git show agent:b", want: "a b c 0 rest c b a b 2",
		},
		"a sparse checkout of the agent's": {
			before: "save in/c; save out/d", agent: "age; git sparse-checkout set in; test ! -e out; save in/e", check: log + names, want: "in/e out/d in/c b a a b in/c in/e out/d",
		},
		"which hides a change": {before: "save out/d", agent: "save out/d; git sparse-checkout set in", check: "git show agent~:out/d", want: "omitted:out/d out/d out/d"},
		"a linked exclude file holds, and is not copied": {
			before: `printf '.env\nSECRET\n' >../exclude; mkdir .git/info; ln -s "$PWD/../exclude" .git/info/exclude; echo SECRET >.env`,
			agent:  "grep -rl SECRET . || true; save c", check: log + noSecret, want: "c b a 0",
		},
		"a .git that is a link": {
			before: `mv .git ../store; ln -s "$PWD/../store" .git; mkdir .git/info; echo .env >.git/info/exclude; echo SECRET >.env; echo 1 >helper`,
			agent:  "ls -A; echo 2 >c", check: names, want: "a b helper a b c helper",
		},
		"a submodule by itself": {before: withLib, from: "../repo/lib", agent: "save m", check: log, want: "m l"},
		"ignore rules in any case": {
			before: "git config core.ignoreCase true; save .gitignore '*.pem'; echo SECRET >KEY.PEM", agent: "ls; save c", check: noSecret, want: "a b 0",
		},
		"a work tree that was moved without git": {agent: "git worktree add -q w -b side; (cd w; save c; echo 1 >d); mv w moved", check: "git show agent:moved/d p/side:c", want: "1 c"},
		"a filter that the base lacks": {
			before: "save app/c; git-crypt init; echo '*.key filter=git-crypt' >.gitattributes; echo SECRET >app/a.key", from: "app",
			agent: "echo 2 >c", refusal: "without your filter git-crypt",
		},
		"a nested repository":       {agent: "git init -q new; cd new; save c", check: names, want: "omitted:the a b new/c"},
		"a nested clone":            {agent: "git clone -q . new; git init -q empty", check: names, want: "a b new/a new/b"},
		"and a commit in that":      {agent: "git clone -q . new; cd new; save c", check: names, want: "omitted:the a b new/a new/b new/c"},
		"a submodule that is moved": {before: withLib, agent: "git mv lib new", check: names, want: ".gitmodules a b new"},
		"a submodule whose move is committed": {
			before: withLib, agent: "git mv lib new; git commit -qm moved; git rev-parse HEAD", check: "git rev-parse agent", same: true,
		},
		"a submodule that is moved and edited": {
			before: withLib, agent: "git mv lib new; echo 2 >>new/l", check: "git show agent:new/l", want: "l 2", failure: "new a submodule",
		},
		"a submodule that is moved without git": {
			before: withLib, agent: "mkdir in; mv lib in/new; echo 2 >>in/new/l", check: names, want: ".gitmodules a b in/new/l lib", failure: "in/new a submodule",
		},
		"a submodule that is added": {
			before: "git init -q ../up; cd ../up; save u", agent: `git submodule -q add "$UP" new`,
			check: names + "git ls-tree --format='%(objecttype)' p/index new", want: ".gitmodules a b new/u commit", failure: "new a submodule",
		},
		"a withheld file in a submodule": {
			before: withLib + "(cd lib; save test real); save c", hidden: "lib/test", agent: "cd lib; save test fake; save m", o: Options{SkipFlagged: true},
			check: "git -C lib show agent:test agent:m", want: "real m",
		},
		"a withheld submodule": {
			before: withLib, hidden: "lib", agent: "mkdir lib; echo fake >lib/l; echo 2 >lib/m", o: Options{SkipFlagged: true}, check: "git -C lib show agent:l agent:m", want: "l 2",
		},
		"staged content that no file has": {
			agent: "save c; echo 1 | tee x >a; rm b; mkdir b; echo 3 >b/in; git add -A; rm -r x b; echo 2 >a",
			check: "git show p/index:x p/index:a p/index:b/in agent:a; git log -1 --format=%s p/index~", want: "1 1 3 2 c",
		},
		"staged content before any commit": {before: "rm -rf .git; git init -q", agent: "echo 1 >x; git add x; rm x", check: "git show p/index:x", want: "1"},
		"staged content in a submodule and a work tree": {
			before: withLib, agent: "git worktree add -q w; for d in lib w; do (cd $d; echo $d >x; git add x; rm x); done",
			check: "git -C lib show p/index:x; git show p/worktrees/w-index:x", want: "lib w",
		},
		"staged content that is not lost needs no ref": {
			before: "echo 1 >mine; git add mine; echo 2 >mine", agent: "echo 3 | tee c >d; git add c; git add -N d; git mv a e; echo 4 >>e",
			check: names + "git for-each-ref refs/p", want: "b c d e mine",
		},
		"git-crypt, restored": {before: withKey, agent: "rm a.key; git checkout -q a.key; save c", check: "git cat-file --filters agent:a.key", want: "SECRET"},
		"git-crypt, restored and edited": {
			before: withKey, agent: "rm *.key; git checkout -q .; save a.key SECRET3; save a.key SECRET4; sed -i 1iSECRET5 b.key; save c",
			check: noSecret + log + "git diff --name-only main agent", want: "0 c a.key a.key b.key a.key .gitattributes b a c", failure: "the change to b.key",
		},
		"git-crypt, staged by the user": {
			before: withKey + "echo SECRET3 >a.key; git add a.key", agent: "git commit -qm c; git tag t", check: "git cat-file --filters p/tags/t:a.key", want: "SECRET3",
		},
		"LFS, restored and edited": {
			before: withLFS + "save c.bin; age", agent: "rm *.bin; git checkout -q .; echo 2 >>a.bin; sed -i 's/^size /&1/' b.bin; sed -i 1ix c.bin; echo 1 >d",
			check: "git diff --name-only main agent", want: "d", failure: "the change to a.bin",
		},
		"another filter, restored and edited": {
			before: "git config filter.b.clean base64; git config filter.b.smudge 'base64 -d'; save .gitattributes '*.b filter=b'; save x.b 'the first line'; save x.b; save y.b; age",
			agent:  "git checkout -q HEAD~2 x.b; echo 2 | tee -a x.b >>y.b", check: "git diff --name-only main agent; git cat-file --filters agent:y.b", want: "y.b y.b 2", failure: "the change to x.b",
		},
		"a filter that takes either form": {
			before: `git config filter.k.clean 'sed s/@.*@/@@/'; git config filter.k.smudge 'sed s/@@/@today@/'; save .gitattributes '*.k filter=k'; save x.k '@today@ and a good deal of other text'; age`,
			agent:  "rm x.k; git checkout -q x.k; echo 2 >>x.k", check: "git show agent:x.k", want: "@@ and a good deal of other text 2",
		},
		"a withheld file is not replaced unasked": {
			before: "save test real", hidden: "test", agent: "save test fake; save c", o: Options{SkipFlagged: true}, check: "git show agent:test agent:c", want: "real c",
		},
		"modes that mean nothing": {
			before: "git config core.fileMode false; chmod +x a b", agent: "save a", check: log + "git diff --name-only main agent", want: "a b a a",
		},
		"ignore rules with classes": {
			before: `for c in blank:1 space:2 xdigit:3 punct:4 graph:5 print:6 cntrl:7; do save .gitignore "[[:${c%:*}:]]${c#*:}"; done
				touch ' 1' ' 2' f3 '_4' '#4' '}4' a5 ' 6' "$(printf '\1')7" x1 x2 x3 x4 x7`,
			agent: "ls; save c", check: "git status --short", want: "a b x1 x2 x3 x4 x7 ?? x1 ?? x2 ?? x3 ?? x4 ?? x7",
		},
		"a message cannot command a terminal": {agent: `git commit -q --allow-empty -m "$(printf 'x\033[2J')"`, check: log, want: "x?[2J b a"},
	} {
		t.Run(name, func(t *testing.T) {
			top, err := filepath.EvalSymlinks(t.TempDir())
			must(t, err)
			repo := filepath.Join(top, "repo")
			shell(t, top, "git init -q repo; cd repo; save a; save b; "+c.before)
			t.Setenv("UP", top+"/up")
			dir := filepath.Join(repo, c.from)
			var hidden []string
			if c.hidden != "" {
				hidden = []string{filepath.Join(repo, c.hidden)}
			}
			texts, output := runSession(t, dir, c.agent, hidden...)
			if strings.HasPrefix(c.from, "../") {
				repo = dir
			}
			const state = "git for-each-ref refs/heads refs/tags refs/stash | grep -v agent || true; git status --short"
			shell(t, repo, c.after)
			before := shell(t, repo, state)
			c.o.Dir = repo
			if c.patchOnly {
				texts, c.o.Commit = Texts{Patch: texts.Patch}, shell(t, repo, "git rev-parse HEAD")
			}
			if c.o.Worktree != "" {
				c.o.Worktree = filepath.Join(repo, c.o.Worktree)
			}
			err = applyTexts(t, texts, c.o)
			if c.refusal != "" {
				if !strings.Contains(fmt.Sprint(err), c.refusal) || shell(t, repo, "git branch --list agent") != "" {
					t.Fatalf("got %v, want %q and no branch", err, c.refusal)
				}
				return
			}
			if (err == nil) != (c.failure == "") || !strings.Contains(fmt.Sprint(err), c.failure) {
				t.Fatalf("got %v, want %q", err, c.failure)
			}
			got := shell(t, repo, c.check)
			if c.same && (got != output || got == "") || !c.same && strings.TrimSpace(output+" "+got) != c.want {
				t.Errorf("the agent said %q, and then came %q; want %q", output, got, c.want)
			}
			if after := shell(t, repo, "git fsck --no-dangling >/dev/null; "+state); after != before {
				t.Errorf("the repository was %q, and is %q", before, after)
			}
		})
	}
}

func TestSurprisesAreNamed(t *testing.T) {
	useGit(t)
	top := t.TempDir()
	shell(t, top, "git init -q repo; cd repo; save a; save b; save test; echo 1 | tee b >notes")
	repo := filepath.Join(top, "repo")
	texts, _ := runSession(t, repo, "rm a; ln -s b a; echo fake >test; git clone -q . new; git add new 2>/dev/null; git commit -qm new", repo+"/test")
	work, err := Parse(texts)
	must(t, err)
	o := Options{Dir: repo, Branch: "agent", Namespace: "p", Message: "rest"}
	flagged, err := work.Flagged(t.Context(), o)
	must(t, err)
	applied, err := work.Apply(t.Context(), o)
	must(t, err)
	if got, want := fmt.Sprintf("%s %s %s %s %.15s", flagged[0].Status, flagged[0].Path, flagged[1].Flag, applied.Uncommitted, errors.Join(applied.Failed...)),
		"replaced test symbolic link [b notes] new a submodule"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// A guest can write any history.
func TestHistoriesThatLie(t *testing.T) {
	useGit(t)
	repo := t.TempDir()
	ids := strings.Fields(shell(t, repo, "git init -q; save dir/a; git switch -qc private; save secret; git switch -q main; git rev-parse main private"))
	base, private, made := ids[0], ids[1], strings.Repeat("1", 40)
	note := func(kind history.Kind, name, id string, mode patch.Mode) string {
		return history.Note{Kind: kind, Name: name, ID: id, Mode: mode}.String()
	}
	commitOn := func(parent string) string {
		return history.Note{Kind: history.Commit, ID: made, Text: "tree 0\nparent " + parent + "\nauthor A <a> 1 +0000\ncommitter A <a> 1 +0000\n\nm\n"}.String()
	}
	add := func(name string) string {
		var text strings.Builder
		must(t, patch.Write(&text, name, patch.Version{}, patch.Version{Mode: patch.Regular, Content: strings.NewReader("x"), Size: 1}))
		return text.String()
	}
	side := note(history.Ref, "refs/heads/side", made, 0)
	for text, want := range map[string]string{
		commitOn(base) + add("fine") + side:                                  "",
		commitOn(base) + add(".git/hooks/pre-push") + side:                   "not a path in a work tree",
		commitOn(base) + add("../out") + side:                                "not a path in a work tree",
		commitOn(base) + add(".g\u200cit/config") + side:                     "git refuses",
		commitOn(base) + add("dir") + side:                                   "in the place of a directory",
		commitOn(base) + note(history.File, "x", private, patch.Regular):     "out of place",
		commitOn(base) + note(history.File, ".git", made, patch.Submodule):   "not a path in a work tree",
		commitOn(base) + note(history.Ref, "refs/../../heads/main", made, 0): "not a name for a ref",
		commitOn(private) + side:                                             "not in the history of the base",
		note(history.Original, ".github", base, 0):                           "out of place",
		add("early"): "out of place",
	} {
		shell(t, repo, "git update-ref -d refs/heads/agent; git update-ref -d refs/p/side")
		start := note(history.Repository, "", base, 0)
		err := applyTexts(t, Texts{Start: []byte(start), Commits: []byte(start + text)}, Options{Dir: repo})
		if arrived := shell(t, repo, "git for-each-ref refs/p") != ""; arrived != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q, for:\n%s", err, want, text)
		}
	}
}
