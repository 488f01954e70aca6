"""The words that the tasks are made of. They were written by a model, and so are the messages' labels."""

from dataclasses import dataclass

CITIES = ["Lisbon", "Osaka", "Nairobi", "Quito", "Tallinn", "Perth", "Lyon", "Pune", "Leeds", "Bergen", "Cusco", "Graz"]


@dataclass
class Setting:
    thing: str
    owner: str
    place: str
    hops: int
    action: str
    columns: tuple[str, str]
    group: str
    groups: list[str]  # no row has the last
    facts: list[tuple[str, str]]  # a sentence, and the question that it answers
    labels: dict[str, list[str]]


SETTINGS = [
    Setting(
        *("order", "customer", "branch", 2, "refund", ("price", "quantity")),
        *("region", ["North", "South", "East", "Central"]),
        [
            ("Goods can be returned within {} days.", "How many days does a buyer have to return goods?"),
            ("Express delivery costs {} euros.", "What does express delivery cost?"),
            ("The warranty lasts {} months.", "How many months does the warranty last?"),
            ("A parcel may weigh up to {} kilograms.", "How heavy may a parcel be?"),
            ("Members get a discount of {} percent.", "What discount do members get?"),
        ],
        {
            "delivery": ["My parcel has still not arrived.", "The courier left the box at the wrong house."],
            "billing": ["I was charged twice for one purchase.", "The invoice shows the wrong tax rate."],
            "account": ["I forgot my password and cannot log in.", "Please change the e-mail address of my profile."],
        },
    ),
    Setting(
        *("shipment", "driver", "garage", 3, "reimburse", ("weight", "pallets")),
        *("route", ["Coastal", "Alpine", "Valley", "Desert"]),
        [
            ("Drivers must rest for {} minutes after each leg.", "How long must a driver rest after a leg?"),
            ("The depot has {} loading bays.", "How many loading bays are there?"),
            ("The speed limit in the yard is {} km/h.", "How fast may one drive in the yard?"),
            ("Tyres are checked every {} days.", "How often are the tyres checked?"),
            ("Each trailer holds {} pallets.", "How many pallets fit in a trailer?"),
        ],
        {
            "breakdown": ["The engine died and the truck will not start.", "A tyre burst on the motorway."],
            "customs": ["The border officer wants an import declaration.", "Duty must be paid before we may cross."],
            "weather": ["Heavy snow has closed the pass.", "The fog is too thick to drive."],
        },
    ),
    Setting(
        *("ticket", "passenger", "office", 2, "credit", ("fare", "seats")),
        *("line", ["Red", "Green", "Blue", "Silver"]),
        [
            ("Boarding closes {} minutes before departure.", "How long before departure does boarding close?"),
            ("A bicycle costs {} euros extra.", "What is the charge for a bicycle?"),
            ("Each carriage has {} seats.", "How many seats does a carriage have?"),
            ("Lost property is kept for {} days.", "For how long is lost property kept?"),
            ("Students pay {} percent less.", "How much less do students pay?"),
        ],
        {
            "delay": ["The train was two hours late.", "We have been waiting on the platform for ages."],
            "lost_property": ["I left my umbrella on the seat.", "Has anyone handed in a black suitcase?"],
            "cleanliness": ["The toilet was filthy.", "There was rubbish all over the floor."],
        },
    ),
    Setting(
        *("invoice", "supplier", "warehouse", 3, "pay", ("total", "items")),
        *("department", ["Sales", "Legal", "Research", "Catering"]),
        [
            ("Invoices are due after {} days.", "After how many days is an invoice due?"),
            ("A reminder costs {} euros.", "What is the fee for a reminder?"),
            ("Records are kept for {} years.", "How many years are records kept?"),
            ("Late payment bears interest of {} percent.", "What is the interest on a late payment?"),
            ("The accounts team has {} members.", "How large is the accounts team?"),
        ],
        {
            "travel": ["Two nights in a hotel and a return flight.", "Taxi from the airport to the conference."],
            "software": ["Yearly licence for the design program.", "Subscription to the cloud database."],
            "furniture": ["Six office chairs and a desk.", "A bookshelf for the meeting room."],
        },
    ),
    Setting(
        *("claim", "member", "hospital", 2, "settle", ("cost", "visits")),
        *("plan", ["Basic", "Family", "Premium", "Student"]),
        [
            ("Claims must be filed within {} days.", "How many days are there to file a claim?"),
            ("The plan pays {} percent of dental work.", "What share of dental work is paid?"),
            ("The excess is {} euros a year.", "How high is the yearly excess?"),
            ("Up to {} sessions of physiotherapy are covered.", "How many physiotherapy sessions are covered?"),
            ("Children are insured until they are {} years old.", "Until what age are children insured?"),
        ],
        {
            "dental": ["I had a tooth pulled last week.", "The bill is for two fillings and a crown."],
            "optical": ["I need new reading glasses.", "This is for an eye test and contact lenses."],
            "maternity": ["These are the costs of the birth.", "The midwife came three times."],
        },
    ),
    Setting(
        *("booking", "guest", "agency", 3, "compensate", ("rate", "nights")),
        *("floor", ["Garden", "Terrace", "Attic", "Basement"]),
        [
            ("Breakfast costs {} euros.", "What is the price of breakfast?"),
            ("The hotel has {} rooms.", "How many rooms does the hotel have?"),
            ("Cancelling is free until {} hours before arrival.", "How many hours before arrival can one cancel free?"),
            ("The pool is {} metres long.", "How long is the pool?"),
            ("The station is {} minutes away on foot.", "How long is the walk to the station?"),
        ],
        {
            "noise": ["The party next door kept us awake.", "The drilling started at six in the morning."],
            "food": ["The soup was cold and the bread stale.", "There was nothing vegetarian at dinner."],
            "repair": ["The shower is broken.", "The lamp by the bed does not work."],
        },
    ),
]
