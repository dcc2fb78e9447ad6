package e2b

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxRuleHeaders bounds the headers of a sandbox's rules, so that the gateway can mask the secrets in them all.
const maxRuleHeaders = 32

// networkRules set headers on a sandbox's HTTPS requests, by host. They hold references to
// secrets, and never their values.
type networkRules map[string][]struct {
	Transform struct {
		Headers map[string]string `json:"headers,omitempty"`
	} `json:"transform"`
}

var reference = regexp.MustCompile(`\$\{e2b\.[^}]*\}`)

// secretIn returns the name of the secret that a reference stands for.
func secretIn(ref string) (name string, ok bool) {
	name, ok = strings.CutPrefix(strings.TrimSuffix(ref, "}"), "${e2b.secrets.")
	return strings.ToLower(name), ok
}

// headers returns all that the rules for a host set. A later rule replaces an earlier one's.
func (r networkRules) headers(host string) map[string]string {
	all := map[string]string{}
	for _, rule := range r[host] {
		for name, value := range rule.Transform.Headers {
			all[http.CanonicalHeaderKey(name)] = value
		}
	}
	return all
}

// references returns those in all of the rules' values.
func (r networkRules) references() (refs []string) {
	for host := range r {
		for _, value := range r.headers(host) {
			refs = append(refs, reference.FindAllString(value, -1)...)
		}
	}
	return refs
}

// checkHosts refuses rules for a host that the template does not allow.
func (r networkRules) checkHosts(template policy.Spec) error {
	count := 0
	for _, host := range slices.Sorted(maps.Keys(r)) {
		count += max(1, len(r.headers(host)))
		if count > maxRuleHeaders {
			return invalid("network.rules may set up to %d headers in all", maxRuleHeaders)
		}
		to, err := plan.ParseDestination(host)
		if err != nil {
			return invalid("network.rules: %v", err)
		}
		if to.IsTopLevelWildcard() {
			return invalid("network.rules: %q is too wide: name a host, or the subdomains of one", to)
		}
		if !template.AllowsEgress(to.WithDefaultHTTPSPort()) {
			return invalid("network.rules: %s is not within the template's allow list", to)
		}
	}
	return nil
}

// fill returns the rules for a supervisor, the most specific first. It leaves out a header
// that refers to a secret that does not exist.
func (r networkRules) fill(secrets secretSet) (filled []control.HeaderRule, err error) {
	specificFirst := func(a, b string) int {
		return cmp.Or(cmp.Compare(strings.Count(a, "*"), strings.Count(b, "*")), cmp.Compare(len(b), len(a)), cmp.Compare(a, b))
	}
	for _, host := range slices.SortedFunc(maps.Keys(r), specificFirst) {
		to, err := plan.ParseDestination(host)
		if err != nil {
			return nil, invalid("network.rules: %v", err)
		}
		rule := control.HeaderRule{Host: to.WithDefaultHTTPSPort(), Header: map[string]string{}, Secrets: map[string]string{}}
		for header, value := range r.headers(host) {
			if secrets.missing(reference.FindAllString(value, -1)) != "" {
				continue
			}
			rule.Header[header] = reference.ReplaceAllStringFunc(value, func(ref string) string {
				name, _ := secretIn(ref)
				rule.Secrets[name] = secrets[name].Value
				return secrets[name].Value
			})
		}
		filled = append(filled, rule)
	}
	return filled, nil
}

// missing returns the first of some references that is not to one of the secrets, or "".
func (secrets secretSet) missing(refs []string) string {
	for _, ref := range refs {
		if name, ok := secretIn(ref); !ok || secrets[name] == nil {
			return ref
		}
	}
	return ""
}

// secretsFor returns a key's secrets, if rules need them.
func (s *Server) secretsFor(ctx context.Context, key *apikey.Key, rules networkRules) (secretSet, error) {
	if len(rules.references()) == 0 {
		return nil, nil
	}
	return s.secrets(ctx, key)
}

func (s *Server) checkSecretsExist(ctx context.Context, key *apikey.Key, rules networkRules) error {
	secrets, err := s.secretsFor(ctx, key, rules)
	if ref := secrets.missing(rules.references()); err == nil && ref != "" {
		return invalid("network.rules: %.200s is not one of this key's secrets: create it first", ref)
	}
	return err
}

// setHeaders gives a sandbox its rules, with the key's secrets as they are now.
func (s *Server) setHeaders(ctx context.Context, key *apikey.Key, box *client.Sandbox, rules networkRules) error {
	secrets, err := s.secretsFor(ctx, key, rules)
	for err == nil {
		filled, fillErr := rules.fill(secrets)
		if fillErr != nil {
			return fillErr
		}
		if err := box.SetHeaders(ctx, filled); err != nil {
			return err
		}
		// A request that changed one meanwhile may have got there first.
		sent := secrets
		secrets, err = s.secretsFor(ctx, key, rules)
		if maps.EqualFunc(sent, secrets, func(a, b *secret) bool { return a.Value == b.Value }) {
			break
		}
	}
	return err
}

// refreshHeaders passes a change of a key's secrets on to the sandboxes that use any.
func (s *Server) refreshHeaders(ctx context.Context, key *apikey.Key) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := s.reconcile(ctx, key.Namespace); err != nil {
		return err
	}
	boxes := s.index.ownedBy(key)
	errs := make([]error, len(boxes))
	forEach(ctx, boxes, func(ctx context.Context, i int, box *sandbox) {
		now, err := box.refreshed(ctx)
		if err == nil && len(now.Restrictions.Network.Rules.references()) > 0 {
			err = s.setHeaders(ctx, key, box.Sandbox, now.Restrictions.Network.Rules)
		}
		if err != nil && !errors.Is(err, wire.Ended) {
			errs[i] = errorf(http.StatusServiceUnavailable, "the change is stored, but sandbox %s may still have the old value: %v", box.Name, err)
		}
	})
	return errors.Join(errs...)
}
