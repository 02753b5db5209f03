// What survives a reload. It is kept for this tab alone, and the page works on if storage is off or full.

export function load(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(`streamsvc.${name}`)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function save(name, value) {
  try {
    sessionStorage.setItem(`streamsvc.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(`The ${name} will not survive a reload.`, error);
  }
}
