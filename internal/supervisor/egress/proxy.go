package egress

import (
	"cmp"
	"encoding/base64"
	"errors"
	"net/url"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpproxy"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// errProxyURL does not quote the URL, which may hold a password.
var errProxyURL = errors.New("the proxy's URL is not of the form http://[user:password@]host:port")

// A proxy is the operator's proxy. A nil one serves no target.
type proxy struct {
	host          plan.Host
	port          uint16
	authorization string
	choose        func(*url.URL) (*url.URL, error)
}

func parseProxy(rawURL string, noProxy []string) (*proxy, error) {
	if rawURL == "" {
		return nil, nil
	}
	u, err := url.Parse(rawURL)
	if err != nil || u.Scheme != "http" {
		return nil, errProxyURL
	}
	host, err := plan.ParseHost(u.Hostname())
	if err != nil {
		return nil, errProxyURL
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), "80"), 10, 16)
	if err != nil || port == 0 {
		return nil, errProxyURL
	}
	config := httpproxy.Config{HTTPSProxy: rawURL, NoProxy: strings.Join(noProxy, ",")}
	p := &proxy{host: host, port: uint16(port), choose: config.ProxyFunc()}
	if u.User != nil {
		password, _ := u.User.Password()
		p.authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password))
	}
	return p, nil
}

func (p *proxy) serves(target gateway.Target) bool {
	if p == nil {
		return false
	}
	via, _ := p.choose(&url.URL{Scheme: "https", Host: target.String()}) // fails only under CGI
	return via != nil
}
