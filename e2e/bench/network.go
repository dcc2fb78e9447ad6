package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	downloadSize = 1 << 30
	// header is what the origin wants of every request to /api.
	header = "Bearer 0123456789abcdef0123456789abcdef"

	squidAddr, nginxAddr, mitmproxyAddr = "127.0.0.1:3128", "127.0.0.1:8443", "127.0.0.1:8444"
)

// nginxConfig takes a directory, a key pair and the rest of the http block.
const nginxConfig = `
daemon off;
worker_processes auto;
pid %[1]s/pid;
events {}
http {
  access_log off;
  client_body_temp_path %[1]s; proxy_temp_path %[1]s; fastcgi_temp_path %[1]s; scgi_temp_path %[1]s; uwsgi_temp_path %[1]s;
  keepalive_requests 10000000;
  ssl_protocols TLSv1.3;
  ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
  ssl_certificate %[2]s;
  ssl_certificate_key %[2]s;
  %[3]s
}`

const originConfig = `
server {
  listen %s:443 ssl;
  location = /large { root %s; }
  location = /public { return 200 '{"ok": true}\n'; }
  location = /api {
    if ($http_authorization != %q) { return 401; }
    return 200 '{"ok": true}\n';
  }
}`

// proxyConfig verifies the origin and logs each request, as the gateway does. Its buffers
// are large, and it keeps a download out of temporary files.
const proxyConfig = `
upstream origin { server %[1]s:443; keepalive 64; keepalive_requests 10000000; }
server {
  listen %[2]s ssl;
  access_log %[3]s;
  location / {
    proxy_pass https://origin;
    proxy_http_version 1.1;
    proxy_buffers 8 64k;
    proxy_max_temp_file_size 0;
    proxy_set_header Connection "";
    proxy_set_header Authorization %[4]q;
    proxy_ssl_protocols TLSv1.3;
    proxy_ssl_name %[1]s;
    proxy_ssl_verify on;
    proxy_ssl_trusted_certificate %[5]s;
  }
}`

const squidConfig = `
http_port %s
acl origin dstdomain %s
http_access allow origin
cache deny all
access_log none
cache_log /dev/null
pid_filename none
pinger_enable off
shutdown_lifetime 0 seconds
mime_table /dev/null
icon_directory %[3]s/usr/share/squid/icons
error_directory %[3]s/usr/share/squid-langpack/en
unlinkd_program %[3]s/usr/lib/squid/unlinkd
logfile_daemon %[3]s/usr/lib/squid/log_file_daemon
`

const brokerPolicy = `
credential "origin" {
  from_file = %q
  hosts     = [%q]
  format    = "{secret}"
}`

// everyCPU keeps a sandbox's quota from holding back what its peers may use freely.
func everyCPU() []string {
	return []string{"--cpus", strconv.Itoa(runtime.NumCPU()), "--memory", "2GiB"}
}

// startOrigin serves HTTPS across the testbed's veth pair, and gives the image a client.
func (b *bench) startOrigin(ctx context.Context, client string) error {
	img, err := testimage.WithPrograms(b.busybox, client)
	if err != nil {
		return err
	}
	origin, err := testbed.Internet.AddHost(originName)
	if err != nil {
		return err
	}
	b.later(func() error { origin.Close(); return nil })
	large := b.path("large")
	err = errors.Join(b.use(img), origin.WriteKeyPair(b.path("origin.pem")), os.WriteFile(large, nil, 0o644), os.Truncate(large, downloadSize))
	if err != nil {
		return err
	}
	return b.nginx(ctx, origin, originName+":443", fmt.Sprintf(originConfig, origin.Addr, b.dir, header))
}

func (b *bench) nginx(ctx context.Context, host *testbed.Host, addr, servers string) error {
	dir, err := os.MkdirTemp(b.dir, "nginx-")
	if err != nil {
		return err
	}
	config := filepath.Join(dir, "nginx.conf")
	if err := os.WriteFile(config, fmt.Appendf(nil, nginxConfig, dir, b.path("origin.pem"), servers), 0o600); err != nil {
		return err
	}
	return b.daemon(ctx, host, listening(addr), b.peer("peers/usr/sbin/nginx"), "-e", "stderr", "-p", dir, "-c", config)
}

// nginxProxy proxies TLS to the origin's TLS, and adds an Authorization header unless that is empty.
func (b *bench) nginxProxy(ctx context.Context, authorization string) error {
	return b.nginx(ctx, nil, nginxAddr, fmt.Sprintf(proxyConfig, originName, nginxAddr, b.path("access.log"), authorization, testbed.CAFile))
}

func (b *bench) download(ctx context.Context) error {
	if err := b.startOrigin(ctx, "curl"); err != nil {
		return err
	}
	config := b.path("squid.conf")
	if err := os.WriteFile(config, fmt.Appendf(nil, squidConfig, squidAddr, originName, b.peer("peers")), 0o644); err != nil {
		return err
	}
	// The name keeps its shared memory apart from that of any other Squid.
	if err := b.daemon(ctx, nil, listening(squidAddr), b.peer("peers/usr/sbin/squid"), "-N", "-d", "1", "-n", fmt.Sprint("bench", os.Getpid()), "-f", config); err != nil {
		return err
	}
	if err := b.nginxProxy(ctx, ""); err != nil {
		return err
	}
	curl := []string{"curl", "-fsS", "--http1.1", "-o", "/dev/null", "-w", "%{speed_download}", "https://" + originName + "/large"}
	speed := func(name string, argv ...[]string) contender {
		return contender{name, func(ctx context.Context) (float64, error) {
			text, err := output(ctx, slices.Concat(argv...)...)
			if err != nil {
				return 0, err
			}
			bytesPerSecond, err := strconv.ParseFloat(text, 64)
			return bytesPerSecond / (1 << 20), err
		}}
	}
	paddock := func(flags ...string) contender {
		return speed("paddock", b.sandboxed(plan.Namespace, everyCPU()...), flags, []string{"--upstream-ca", testbed.CAFile, "--"}, curl)
	}
	squid, direct := speed("Squid", curl, []string{"--cacert", testbed.CAFile, "--proxy", squidAddr}), speed("direct", curl, []string{"--cacert", testbed.CAFile})
	if err := b.run(ctx, race{"Download of 1 GiB over TLS that passes through", "MiB/s", 9, target{least: 1}}, paddock("--passthrough", originName), squid, direct); err != nil {
		return err
	}
	nginx := speed("nginx", curl, []string{"--cacert", testbed.CAFile, "--connect-to", "::" + nginxAddr})
	return b.run(ctx, race{"Download of 1 GiB over inspected TLS", "MiB/s", 9, target{least: 0.7}}, paddock(), nginx)
}

// startLoad starts the origin, and returns the command that sends it requests.
func (b *bench) startLoad(ctx context.Context) ([]string, error) {
	wrk, err := filepath.EvalSymlinks(b.peer("peers/usr/bin/wrk"))
	if err != nil {
		return nil, err
	}
	return []string{wrk, "--threads", "1", "--connections", "16", "--duration", "5s", "--timeout", "1m"}, b.startOrigin(ctx, wrk)
}

func (b *bench) requests(ctx context.Context) error {
	load, err := b.startLoad(ctx)
	if err != nil {
		return err
	}
	if err := b.nginxProxy(ctx, ""); err != nil {
		return err
	}
	return b.run(ctx, race{"Inspected HTTPS requests, on 16 connections", "requests/s", 5, target{least: 0.3}},
		requestRate("paddock", originName+":443/public", b.sandboxed(plan.Namespace, everyCPU()...), []string{"--upstream-ca", testbed.CAFile, "--"}, load),
		requestRate("nginx", nginxAddr+"/public", load),
	)
}

func (b *bench) broker(ctx context.Context) error {
	load, err := b.startLoad(ctx)
	if err != nil {
		return err
	}
	rules, secret := b.path("policy.hcl"), b.path("secret")
	err = errors.Join(
		os.WriteFile(secret, []byte(header), 0o600),
		os.WriteFile(rules, fmt.Appendf(nil, brokerPolicy, secret, originName), 0o600),
		b.nginxProxy(ctx, header),
		b.daemon(ctx, nil, listening(mitmproxyAddr), b.peer("clients/mitmproxy/bin/mitmdump"), "--quiet",
			"--mode", "reverse:https://"+originName+"@"+mitmproxyAddr, "--modify-headers", "/~q/Authorization/"+header,
			"--set", "confdir="+b.path("mitmproxy"), "--set", "ssl_verify_upstream_trusted_ca="+testbed.CAFile),
	)
	if err != nil {
		return err
	}
	brokered := []string{"--upstream-ca", testbed.CAFile, "--policy", rules, "--credential", "origin", "--"}
	return b.run(ctx, race{"HTTPS requests that get a header, on 16 connections", "requests/s", 5, target{least: 0.25}},
		requestRate("paddock", originName+":443/api", b.sandboxed(plan.Namespace, everyCPU()...), brokered, load),
		requestRate("nginx", nginxAddr+"/api", load),
		requestRate("mitmproxy", mitmproxyAddr+"/api", load),
	)
}

var (
	wrkRate   = regexp.MustCompile(`Requests/sec:\s*([\d.]+)`)
	wrkErrors = regexp.MustCompile(`Non-2xx.*|Socket errors.*`)
)

// requestRate fails unless every request succeeds, which one for /api does only with the header.
func requestRate(name, url string, wrk ...[]string) contender {
	return contender{name, func(ctx context.Context) (float64, error) {
		text, err := output(ctx, append(slices.Concat(wrk...), "https://"+url)...)
		if err != nil {
			return 0, err
		}
		rate := wrkRate.FindStringSubmatch(text)
		if rate == nil || wrkErrors.MatchString(text) {
			return 0, fmt.Errorf("not every request succeeded:\n%s", text)
		}
		return strconv.ParseFloat(rate[1], 64)
	}}
}
