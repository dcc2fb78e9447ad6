//go:build e2e

package egress_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	secretVariable = "FORGE_TOKEN"
	secret         = "the-forges-own-token"
	// brokered.test is intercepted, and answers only the requests that were.
	brokerPolicy = `
credential "forge" {
  from_env = "` + secretVariable + `"
  hosts    = ["brokered.test"]
}`
	bothURLs = "https://direct.test/ https://brokered.test/"
)

// forges starts one forge that is only allowed and one that has a credential, and
// returns the flags that allow both.
func forges(t *testing.T) (both []forge, flags []string) {
	t.Helper()
	both = []forge{newForge(t, "direct", ""), newForge(t, "brokered", "Bearer "+secret)}
	return both, []string{"--policy", writeTemp(t, brokerPolicy), "--credential", "forge", "--allow", "direct.test"}
}

// A client is a script that uses both forges, and what it prints of each.
type client struct{ name, script, want string }

func (c client) test(t *testing.T, b *box) {
	t.Run(c.name, func(t *testing.T) {
		b.ok(t, "cd $(mktemp -d)\n"+c.script, fmt.Sprintf(c.want, "direct"), fmt.Sprintf(c.want, "brokered"))
	})
}

const (
	nodeFetch     = `-e '(async () => { for (const url of process.argv.slice(1)) console.log(await (await fetch(url)).text()) })()' ` + bothURLs
	pythonRequest = `python3 -c 'import requests, sys; [print(requests.get(url).text) for url in sys.argv[1:]]' ` + bothURLs
	goDownload    = `GOMODCACHE=$PWD GOPROXY=https://direct.test/go,https://brokered.test/go GONOSUMDB=example.test \
		go mod download example.test/direct@v1.0.0 example.test/brokered@v1.0.0
		cat example.test/*/README`
	gitClone = `for host in direct brokered; do git clone -q https://$host.test/git/repo.git $host; done; cat */README`
)

// Each tool is told where its index is, and nothing about proxies or certificates.
// It runs once for both forges, as starting it is what takes an emulated VM long.
var tools = []client{
	{"curl", "curl -fsS " + bothURLs, "hello from %s.test"},
	{"git clone", gitClone, "README of %s"},
	{"requests", pythonRequest, "hello from %s.test"},
	// An emulator would spend longer optimising fetch's WebAssembly than that saves.
	{"node fetch", "node --liftoff-only " + nodeFetch, "hello from %s.test"},
	{"go mod download", goDownload, "module of %s"},
	{"pip", `pip install -q --disable-pip-version-check --no-compile --target . \
		--index-url https://direct.test/pypi --extra-index-url https://brokered.test/pypi direct brokered
		cat *.py`, "wheel of %s"},
	// The same goes for compiling npm's JavaScript.
	{"npm", `NODE_OPTIONS=--jitless npm install --no-audit --no-update-notifier \
		--@direct:registry=https://direct.test/npm --@brokered:registry=https://brokered.test/npm @direct/pkg @brokered/pkg
		cat node_modules/*/pkg/package.json`, "tarball of %s"},
	{"apt", `mkdir -p /etc/apt/apt.conf.d /etc/apt/preferences.d /var/lib/apt/lists/partial /var/cache/apt/archives/partial /var/lib/dpkg
		touch /var/lib/dpkg/status
		printf 'deb [trusted=yes] %s/apt ./\n' http://direct.test https://brokered.test >/etc/apt/sources.list
		apt-get update -qq && apt-get download -qq direct brokered
		grep -h '^Description' *.deb`, "deb of %s"},
}

// TestSandbox holds all that depends on the isolation and can share a boot.
func TestSandbox(t *testing.T) {
	eachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		both, flags := forges(t)
		key := sshServer(t, both[0].Host)
		db := testbed.Local.Host(t, "db.corp.test")
		postgres(t, db)
		b := start(t, isolation, toolsImage(t), append(flags,
			"--allow", "direct.test:22,db.corp.test:5432,*.allowed.test,late.allowed.test:7000,unknown.allowed.test:7000", "--deny", "gist.allowed.test",
			"--allow-private", db.Addr.String(), "--publish", "18080:8080", "--memory", "1GiB",
			"--config", writeTemp(t, `egress {
  rule {
    host    = "ruled.allowed.test:7000-7001"
    methods = ["GET"]
  }
}`))...)

		for _, tool := range tools {
			tool.test(t, b)
		}
		t.Run("git push", func(t *testing.T) { testLargePush(t, b, both) })
		t.Run("ssh", func(t *testing.T) {
			b.ok(t, "umask 077; echo '"+key+"' >/tmp/key; ssh -i /tmp/key -o StrictHostKeyChecking=accept-new direct.test true", "hello from sshd")
		})
		t.Run("psql", func(t *testing.T) {
			b.ok(t, `psql -h db.corp.test -U agent -Atc "select 'TLS is ' || ssl from pg_stat_ssl where pid = pg_backend_pid()" postgres`, "TLS is true")
		})
		t.Run("both forges were inspected", func(t *testing.T) {
			if direct, brokered := b.count(t, "GET direct.test:"), b.count(t, "GET brokered.test:"); direct == 0 || brokered == 0 {
				t.Errorf("the gateway recorded %d requests to direct.test and %d to brokered.test", direct, brokered)
			}
		})
		t.Run("denials", func(t *testing.T) { testDenials(t, b) })
		t.Run("datagrams", func(t *testing.T) { testDatagrams(t, b, both[0].Host) })
		t.Run("closed ports", func(t *testing.T) { testClosedPorts(t, b) })
		t.Run("lookups", func(t *testing.T) { testLookups(t, b) })
		t.Run("small MTU", func(t *testing.T) { testSmallMTU(t, b) })
		t.Run("inbound", func(t *testing.T) { testInbound(t, b) })
		// This ends the sandbox.
		t.Run("dead gateway", func(t *testing.T) { testDeadGateway(t, b) })
	})
}

func testLargePush(t *testing.T, b *box, both []forge) {
	b.ok(t, "cd "+largeRepository()+"; for host in direct brokered; do git push -q https://$host.test/git/repo.git large; done")
	commit := onHost(t, largeRepository(), "git", "rev-parse", "large")
	for _, f := range both {
		if got := onHost(t, f.repository, "git", "rev-parse", "large"); got != commit {
			t.Errorf("%s has commit %s, want %s", f.Name, got, commit)
		}
		wantText(t, onHost(t, f.repository, "git", "cat-file", "-s", "large:large"), fmt.Sprint(50<<20))
	}
	gateway := b.gateway(t)
	if peak := statusField(t, gateway, "VmHWM") - statusField(t, gateway, "RssFile"); peak > 25<<10 {
		t.Errorf("the gateway grew to %d KiB, so it held on to much of a body", peak)
	}
}

// With the kernel's usual send buffer, Debian 12's git garbles some such pushes. It also hangs if an
// HTTP/2 window closes on a push's last 2 KiB. The forge's window never closes here, and the gateway's would.
func TestPushesArriveIntact(t *testing.T) {
	isolation := hostSide(t)
	_, flags := forges(t)
	start(t, isolation, toolsImage(t), append(flags, "--passthrough", "direct.test")...).ok(t, fmt.Sprintf(`cd /tmp; git init -q -b new; git config core.compression 0
		for i in $(seq 8); do
			head -c %d /dev/urandom >$i; git add $i; git -c user.name=t -c user.email=t@t commit -qm $i
			for host in direct brokered; do
				GIT_TRACE_CURL=/tmp/$host GIT_TRACE_CURL_NO_DATA=1 git push -q https://$host.test/git/repo.git new
			done
		done
		for host in direct brokered; do echo $host in $(sed -n 's/.*Send header: POST .* //p' $host | tail -n 1).; done`, testbed.UploadWindow*3/4),
		"direct in HTTP/2.", "brokered in HTTP/1.1.")
}

// withoutEnvironment runs what follows it with no variables but PATH.
const withoutEnvironment = "env -i PATH=$PATH "

// The agent does this work alike under every isolation, and Java is slow to emulate.
func TestTrustStores(t *testing.T) {
	isolation := hostSide(t)
	_, flags := forges(t)
	// The forge that passes through shows that each store keeps the image's roots.
	b := start(t, isolation, toolsImage(t), append(flags, "--memory", "1GiB", "--passthrough", "direct.test")...)
	const hello, java = "hello from %s.test", " -cp /opt/fetch Fetch " + bothURLs
	for _, c := range []client{
		{"java with JKS", "java" + java, hello},
		{"java with PKCS12", "java -Djavax.net.ssl.trustStore=/opt/java/openjdk/lib/security/cacerts" + java, hello},
		// Debian's certifi.where() names the system's bundle, and not this one.
		{"certifi", "curl -fsS --capath /none --cacert " + sitePackages + "/certifi/cacert.pem " + bothURLs, hello},

		{"bare curl", withoutEnvironment + "curl -fsS " + bothURLs, hello},
		{"bare git", withoutEnvironment + "sh -ec '" + gitClone + "'", "README of %s"},
		{"bare requests", withoutEnvironment + pythonRequest, hello},
		{"bare OpenSSL", withoutEnvironment + `python3 -c 'import sys, urllib.request as r; [print(r.urlopen(url).read()) for url in sys.argv[1:]]' ` + bothURLs, hello},
		{"bare go", withoutEnvironment + "GOROOT=$GOROOT HOME=$PWD " + goDownload, "module of %s"},
		{"bare node", withoutEnvironment + "node --use-openssl-ca " + nodeFetch, hello},
	} {
		c.test(t, b)
	}

	// Node checks a certificate only after the handshake, and sends no alert.
	t.Run("node with its own roots", func(t *testing.T) {
		b.fails(t, withoutEnvironment+`node -e 'https.get("https://brokered.test/", {ca: fs.readFileSync(process.argv[1], "utf8").split(/(?=-----BEGIN)/)[0]})' /etc/node-roots.pem`)
		b.wantEvents(t, "have it trust /run/paddock/ca-bundle.pem")
	})
	t.Run("stores that are rebuilt", func(t *testing.T) {
		b.ok(t, "cat /usr/local/share/ca-certificates/*.crt | cmp - /run/paddock/ca.pem")
	})
	t.Run("node on the guest's loopback", func(t *testing.T) {
		before := len(b.audit(t))
		b.ok(t, withoutEnvironment+`node -e 'http.createServer((_, reply) => reply.end("stayed inside")).listen(80, "127.0.0.1",
			async () => { console.log(await (await fetch("http://127.0.0.1")).text()); process.exit() })'`, "stayed inside")
		if events := b.audit(t)[before:]; len(events) > 0 {
			t.Errorf("the gateway saw:\n%s", strings.Join(events, "\n"))
		}
	})
}

func TestImageWithoutRootsGetsTheHosts(t *testing.T) {
	isolation := hostSide(t)
	_, flags := forges(t)
	b := start(t, isolation, curlImage(t), append(flags, "--user", "agent", "--passthrough", "direct.test")...)
	client{"curl", "curl -fsS " + bothURLs, "hello from %s.test"}.test(t, b)
	client{"bare curl", withoutEnvironment + "curl -fsS " + bothURLs, "hello from %s.test"}.test(t, b)
}
