package policy

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

type injectBlock struct {
	Hosts  []string `hcl:"hosts"`
	Header string   `hcl:"header,optional"`
	Format string   `hcl:"format,optional"`
	Basic  string   `hcl:"basic,optional"`
	Query  string   `hcl:"query,optional"`
	AWS    bool     `hcl:"aws_sigv4,optional"`
}

// ways counts the settings that each choose a way to send the secret.
func (b injectBlock) ways() int {
	return countTrue(b.Header != "" || b.Format != "", b.Basic != "", b.Query != "", b.AWS)
}

// parseInjections combines the provider's injections, the block's own and its inject blocks.
func (b credentialBlock) parseInjections(at location, p provider) (all []plan.Injection) {
	add := func(at location, block injectBlock) {
		next := block.parse(at)
		for _, host := range next.Hosts {
			if slices.ContainsFunc(plan.Credential{Injections: all}.Hosts(), host.Overlaps) {
				at.field("hosts").reportf("the credential already says how it is sent to %s", host)
			}
		}
		all = append(all, next)
	}

	own := injectBlock{b.Hosts, b.Header, b.Format, b.Basic, b.Query, b.AWS}
	written := own.Hosts != nil || own.ways() > 0
	switch {
	case p.forge != nil && *p.forge == plan.GitHub && written:
		at.field("provider").reportf(`github fixes its hosts and how the secret is sent: for a server of your own, write provider = "github-enterprise"`)
	case p.forge != nil && len(b.Inject) > 0:
		at.field("inject").reportf("repos could not narrow a host that is not the provider's: give that one a credential of its own")
	case p.forge != nil && p.inject[0].Hosts == nil && own.Hosts == nil:
		at.field("provider").reportf(`name your server, as in hosts = ["github.corp.example"]`)
	case own.ways() > 0 && p.inject != nil:
		at.field("provider").reportf("a provider says how the secret is sent: remove header, format, basic, query and aws_sigv4, or the provider")
	case p.inject != nil && p.inject[0].Hosts == nil && own.Hosts == nil:
		at.field("provider").reportf(`it has a host in each region: add yours, as in hosts = ["bedrock-runtime.us-east-1.amazonaws.com"]`)
	case p.inject != nil:
		for _, block := range p.inject {
			if own.Hosts != nil { // a proxy in front of the provider
				block.Hosts = own.Hosts
			}
			add(at, block)
		}
	case written || len(b.Inject) == 0 && b.Provider == "":
		add(at, own)
	}
	for at, block := range each(at.field("inject"), b.Inject) {
		add(at, block)
	}
	return all
}

// framingHeaders route or delimit a request, and do not reach a server as written.
var framingHeaders = []string{
	"Connection", "Content-Length", "Expect", "Host", "Keep-Alive", "Proxy-Authorization",
	"Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

func (b injectBlock) parse(at location) plan.Injection {
	i := plan.Injection{Hosts: parseCredentialHosts(at.field("hosts"), b.Hosts, 443), Format: plan.SecretMark}
	switch {
	case b.ways() > 1:
		at.reportf("choose one of header and format, basic, query and aws_sigv4; an inject block can give other hosts another")
	case b.AWS:
		i.AWS = true
	case b.Query != "":
		i.Query = strings.TrimSpace(b.Query)
		if i.Query == "" || url.QueryEscape(i.Query) != i.Query {
			at.field("query").reportf(`write the parameter's name alone, such as "key"`)
		}
	case b.Basic != "":
		i.Basic, i.Format = true, strings.TrimSpace(b.Basic)
		checkFormat(at.field("basic"), i.Format, "user:"+plan.SecretMark)
	default:
		i.Header = cmp.Or(strings.TrimSpace(b.Header), "Authorization")
		i.Format = cmp.Or(strings.TrimSpace(b.Format), "Bearer "+plan.SecretMark)
		if !httpguts.ValidHeaderFieldName(i.Header) {
			at.field("header").reportf(`write the header's name alone, such as "x-api-key", and put its value in format`)
		} else if slices.Contains(framingHeaders, http.CanonicalHeaderKey(i.Header)) {
			at.field("header").reportf("%s belongs to HTTP itself and cannot carry a credential", i.Header)
		}
		checkFormat(at.field("format"), i.Format, "Bearer "+plan.SecretMark)
	}
	return i
}

func checkFormat(at location, format, example string) {
	if strings.ContainsFunc(format, unicode.IsControl) {
		at.reportf("a header's value cannot have a line break or other control character")
	} else if !strings.Contains(format, plan.SecretMark) {
		at.reportf("it must contain %s, as in %q", plan.SecretMark, example)
	}
}
